// The TensorRT that loaded this library. The library links none, and one build serves versions 10
// and 11.
#pragma once

#include <NvInferRuntime.h>

#include <exception>
#include <vector>

namespace opgraft::trt {

// The global plugin registry of one loaded TensorRT library.
class Registry {
 public:
  // Those of the full, lean and dispatch libraries that are in the process. Never TensorRT-RTX's,
  // which aborts when it picks a plugin.
  static std::vector<Registry> loaded();

  bool add(nvinfer1::IPluginCreatorInterface& creator, const char* plugin_namespace) const;
  void remove(const nvinfer1::IPluginCreatorInterface& creator) const;
  int major_version() const { return major_; }

 private:
  Registry(void* registry, int major) : registry_(registry), major_(major) {}

  void* registry_;
  int major_;
};

void set_logger_finder(nvinfer1::ILoggerFinder* finder);

// Goes to TensorRT's logger if it has offered one, and otherwise to stderr.
void log_error(const char* message) noexcept;

// TensorRT's callbacks are noexcept: gives fn's result, or logs why there is none.
template <class Result, class Fn>
Result guarded(Result on_failure, Fn fn) noexcept {
  try {
    return fn();
  } catch (const std::exception& error) {
    log_error(error.what());
    return on_failure;
  }
}

}  // namespace opgraft::trt

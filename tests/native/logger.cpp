// A logger and its finder, laid out as one version's headers say. With no GPU, TensorRT has no
// logger of its own to offer a plugin library.
#include <NvInferRuntime.h>

#include <cstdio>

namespace {

struct Logger final : nvinfer1::ILogger {
  void log(Severity severity, const char* message) noexcept override {
    std::printf("logged at severity %d: %s\n", static_cast<int>(severity), message);
    std::fflush(stdout);
  }
} logger;

struct Finder final : nvinfer1::ILoggerFinder {
  nvinfer1::ILogger* findLogger() override { return &logger; }
} finder;

}  // namespace

extern "C" __attribute__((visibility("default"))) nvinfer1::ILoggerFinder* opgraft_logger_finder() {
  return &finder;
}

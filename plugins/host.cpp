#include "host.h"

#include <dlfcn.h>

#include <atomic>
#include <cstdio>

#include "core/error.h"

namespace opgraft::trt {
namespace {

// TensorRT 11 dropped four methods of IPluginRegistry and gave ILoggerFinder and ILogger a base
// class, so a call compiled against one version's headers lands on the wrong method in the other.
// These are the positions in the virtual tables. The interfaces that plugins implement, and those
// of shape expressions, did not change.
struct Slots {
  int major, register_creator, deregister_creator, find_logger, log;
};
constexpr Slots kSlots[] = {{10, 12, 15, 0, 0}, {11, 8, 11, 4, 4}};

const Slots& slots(int major) { return kSlots[major - kSlots[0].major]; }

template <class Result, class... Args>
Result call_virtual(void* object, int slot, Args... args) {
  using Method = Result (*)(void*, Args...);
  return (*static_cast<Method**>(object))[slot](object, args...);
}

std::atomic<void*> logger_finder{nullptr};
std::atomic<int> finder_major{0};

}  // namespace

std::vector<Registry> Registry::loaded() {
  std::vector<Registry> found;
  for (const Slots& version : kSlots) {
    for (const char* flavour : {"", "_lean", "_dispatch"}) {
      // The handle stays open, as the registry has to outlive our entries in it.
      void* library = dlopen(join("libnvinfer", flavour, ".so.", version.major).c_str(),
                             RTLD_LAZY | RTLD_NOLOAD);
      const auto get =
          reinterpret_cast<void* (*)()>(library ? dlsym(library, "getPluginRegistry") : nullptr);
      if (void* registry = get ? get() : nullptr) found.push_back({registry, version.major});
    }
  }
  return found;
}

bool Registry::add(nvinfer1::IPluginCreatorInterface& creator, const char* plugin_namespace) const {
  return call_virtual<bool>(registry_, slots(major_).register_creator, &creator, plugin_namespace);
}

void Registry::remove(const nvinfer1::IPluginCreatorInterface& creator) const {
  call_virtual<bool>(registry_, slots(major_).deregister_creator, &creator);
}

void set_logger_finder(nvinfer1::ILoggerFinder* finder) {
  const std::vector<Registry> hosts = Registry::loaded();
  // With both versions in the process, there is no telling whose finder this is.
  if (hosts.empty() || hosts.front().major_version() != hosts.back().major_version()) return;
  finder_major = hosts.front().major_version();
  logger_finder = finder;
}

void log_error(const char* message) noexcept {
  void* finder = logger_finder;
  void* logger = finder ? call_virtual<void*>(finder, slots(finder_major).find_logger) : nullptr;
  if (logger) {
    call_virtual<void>(logger, slots(finder_major).log, nvinfer1::ILogger::Severity::kERROR,
                       message);
  } else {
    std::fprintf(stderr, "opgraft: %s\n", message);
  }
}

}  // namespace opgraft::trt

// The runtime's functions for kernels, and the hooks that nvcc's host code calls.
//
// The PTX of a library is in a file beside it, with ".ptx" added to its name. The kernels of a
// library that has none, such as torch's own, cannot run.
#include <cxxabi.h>
#include <dlfcn.h>

#include <fstream>

#include "host/machine.h"

using namespace simulator;

namespace {

struct Function {
  const char* name;
  size_t allowed_shared_bytes[kDevices] = {};
};

// By the address of each kernel's host stub.
std::unordered_map<const void*, Function>& functions() {
  static auto* all = new std::unordered_map<const void*, Function>;
  return *all;
}

Function& function_at(const void* stub) {
  const auto found = functions().find(stub);
  if (found == functions().end()) fail("no library registered a kernel at ", stub);
  return found->second;
}

std::string readable(const char* name) {
  const std::unique_ptr<char, decltype([](char* text) { std::free(text); })> demangled(
      abi::__cxa_demangle(name, nullptr, nullptr, nullptr));
  return demangled ? demangled.get() : name;
}

Dl_info library_of(const void* stub) {
  Dl_info library;
  dladdr(stub, &library);
  return library;
}

Module& module_of(const void* stub) {
  static auto& modules = *new std::map<std::string, Module>;
  const Dl_info library = library_of(stub);
  if (const auto found = modules.find(library.dli_fname); found != modules.end())
    return found->second;
  const std::ifstream file(join(library.dli_fname, ".ptx"));
  if (!file) lacks("the kernels of ", library.dli_fname);
  return modules.try_emplace(library.dli_fname, join(file.rdbuf())).first->second;
}

template <class Fn>
void naming_the_kernel(const char* name, Fn fn) {
  try {
    fn();
  } catch (const Fault& fault) {
    fail(fault.what(), "\n  in ", readable(name));
  }
}

void launch(Machine& m, const cudaLaunchConfig_t& config, const void* stub, void** arguments) {
  const Function& function = function_at(stub);
  if (m.settings.dry_run && !std::ifstream(join(library_of(stub).dli_fname, ".ptx"))) {
    ++m.record.calls["another library's kernel"];
    return;
  }
  naming_the_kernel(function.name, [&] {
    const Kernel& kernel = module_of(stub).kernel(function.name, m.settings.architecture);
    const Streams::Pointer stream = m.stream(config.stream);
    const Extent grid = {config.gridDim.x, config.gridDim.y, config.gridDim.z};
    const Extent block = {config.blockDim.x, config.blockDim.y, config.blockDim.z};
    const size_t shared_bytes = kernel.static_shared_bytes + config.dynamicSmemBytes;
    if (config.numAttrs) lacks("launch attributes");
    if (grid.count() == 0 || std::max(grid.y, grid.z) > 65535 || block.count() == 0 ||
        block.z > 64 || block.count() > unsigned(kernel.most_threads))
      fail("a launch of ", grid.count(), " blocks of ", block.count(), " threads");
    if (stream->device != this_thread().device()) fail("a launch on another device's stream");
    if (shared_bytes > device_properties().sharedMemPerBlock &&
        config.dynamicSmemBytes > function.allowed_shared_bytes[stream->device])
      fail("a launch with more shared memory than was reserved: ", config.dynamicSmemBytes);

    m.record.launches.push_back({function.name, grid.count(), m.streams.is_default(stream)});
    if (m.settings.dry_run) return;
    std::vector<char> parameters(kernel.parameter_bytes);
    for (const auto& [offset, size] : kernel.parameters)
      std::memcpy(&parameters[offset], *arguments++, size);
    const Launch described = {
        kernel, parameters, grid, block, shared_bytes, stream->device, m.settings.backwards != 0};
    m.streams.queue(stream, m.checked([&m, described, name = function.name] {
      naming_the_kernel(name, [&] {
        m.record.in_busiest_blocks += run_grid(described, m.memory, m.record.instructions);
      });
    }));
  });
}

thread_local cudaLaunchConfig_t pushed_configuration;

}  // namespace

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub,
                                void** arguments) {
  return serve_runtime(__func__, [&](Machine& m) { launch(m, *config, stub, arguments); });
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  const cudaLaunchConfig_t config = {grid, block, shared_bytes, stream, nullptr, 0};
  return cudaLaunchKernelExC(&config, stub, arguments);
}

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute attribute, int value) {
  return serve_runtime(__func__, [&](Machine&) {
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize)
      lacks("the function attribute ", attribute);
    if (size_t(value) > device_properties().sharedMemPerBlockOptin)
      fail("the device does not have ", value, " bytes of shared memory for a block");
    function_at(stub).allowed_shared_bytes[this_thread().device()] = value;
  });
}

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
char __cudaInitModule(void**) { return true; }

void __cudaRegisterFunction(void**, const char* stub, char*, const char* name) {
  const std::lock_guard lock(machine().mutex);
  functions()[stub] = {name};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
  pushed_configuration = {grid, block, shared_bytes, stream, nullptr, 0};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       cudaStream_t* stream) {
  const cudaLaunchConfig_t& pushed = pushed_configuration;
  *grid = pushed.gridDim, *block = pushed.blockDim;
  *shared_bytes = pushed.dynamicSmemBytes, *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* stub) {
  *handle = stub;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* handle, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(handle, grid, block, arguments, shared_bytes, stream);
}

}  // extern "C"

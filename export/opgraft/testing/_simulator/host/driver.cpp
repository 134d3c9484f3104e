// The driver's functions. Only primary contexts exist, and its status codes are the runtime's.
#include <cuda.h>
#include <dlfcn.h>

#include "host/machine.h"

using namespace simulator;

namespace {

constexpr uintptr_t kFirstContext = 0x100;

CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(kFirstContext + device); }

int device_of(CUcontext context) {
  return valid_device(reinterpret_cast<uintptr_t>(context) - kFirstContext);
}

void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

Event& event_of(CUevent handle) { return *reinterpret_cast<Event*>(handle); }

CUresult anywhere(const char* name, const std::function<void(Machine&)>& body) {
  return static_cast<CUresult>(serve(name, body));
}

// Unlike the runtime, the driver never makes a context current by itself.
CUresult in_context(const char* name, const std::function<void(Machine&)>& body) {
  return this_thread().contexts.empty() ? CUDA_ERROR_INVALID_CONTEXT : anywhere(name, body);
}

// cuda.h renames some functions to a second version, and callers ask for them by the first name.
void* entry_point(const char* name) {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&entry_point), &self);
  static void* library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  void* renamed = dlsym(library, join(name, "_v2").c_str());
  return renamed ? renamed : dlsym(library, name);
}

}  // namespace

CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* result) {
  *function = entry_point(name);
  if (result)
    *result = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = entry_point(name);
  if (result)
    *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

CUresult cuGetErrorName(CUresult code, const char** name) {
  *name = cudaGetErrorName(static_cast<cudaError_t>(code));
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult code, const char** text) {
  *text = cudaGetErrorString(static_cast<cudaError_t>(code));
  return CUDA_SUCCESS;
}

// There is no log to call back with.
CUresult cuLogsRegisterCallback(CUlogsCallback, void*, CUlogsCallbackHandle*) {
  return CUDA_SUCCESS;
}

CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle) { return CUDA_SUCCESS; }

CUresult cuInit(unsigned) {
  return anywhere(__func__, [](Machine&) {});
}

CUresult cuDriverGetVersion(int* version) {
  return anywhere(__func__, [&](Machine& m) { *version = m.settings.driver_version; });
}

CUresult cuDeviceGetCount(int* count) {
  return anywhere(__func__, [&](Machine&) { *count = kDevices; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return anywhere(__func__, [&](Machine&) { *device = valid_device(ordinal); });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice) {
  return anywhere(__func__, [&](Machine&) { std::snprintf(name, length, "%s", kDeviceName); });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) {
  return anywhere(__func__, [&](Machine&) { *bytes = kDeviceBytes; });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  return anywhere(__func__, [&](Machine&) {
    *value = device_attribute(static_cast<cudaDeviceAttr>(attribute));
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return anywhere(__func__, [&](Machine&) { *context = context_of(valid_device(device)); });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return anywhere(__func__, [&](Machine&) { valid_device(device); });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  return anywhere(__func__, [&](Machine&) { *flags = 0, *active = true; });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  const std::vector<int>& contexts = this_thread().contexts;
  return anywhere(__func__, [&](Machine&) {
    *context = contexts.empty() ? nullptr : context_of(contexts.back());
  });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  std::vector<int>& contexts = this_thread().contexts;
  return anywhere(__func__, [&](Machine&) {
    if (!contexts.empty()) contexts.pop_back();
    if (context) contexts.push_back(device_of(context));
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return anywhere(__func__,
                  [&](Machine&) { this_thread().contexts.push_back(device_of(context)); });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return in_context(__func__, [&](Machine&) {
    if (context) *context = context_of(this_thread().device());
    this_thread().contexts.pop_back();
  });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return in_context(__func__, [&](Machine&) { *device = this_thread().device(); });
}

CUresult cuCtxSynchronize() {
  return in_context(__func__, [&](Machine& m) { m.wait_for_device(this_thread().device()); });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return in_context(__func__, [&](Machine&) { cudaMemGetInfo(free, total); });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return in_context(__func__, [&](Machine& m) {
    if (size == 0) throw Refusal{cudaErrorInvalidValue};
    *address = reinterpret_cast<CUdeviceptr>(m.allocate(size));
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return in_context(__func__, [&](Machine& m) { m.release(pointer(address)); });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return anywhere(__func__, [&](Machine& m) {
    const Allocation* found = m.memory.find(address, 1);
    if (!found && !m.is_pinned(pointer(address))) throw Refusal{cudaErrorInvalidValue};
    if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
      *static_cast<CUmemorytype*>(value) = found ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    } else if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
      *static_cast<int*>(value) = found ? found->device : 0;
    } else {
      lacks("the pointer attribute ", attribute);
    }
  });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  return in_context(__func__, [&](Machine& m) {
    m.copy(pointer(to), from, size, cudaMemcpyHostToDevice, nullptr, false);
  });
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  return in_context(__func__, [&](Machine& m) {
    m.copy(to, pointer(from), size, cudaMemcpyDeviceToHost, nullptr, false);
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return in_context(__func__, [&](Machine& m) {
    m.copy(pointer(to), from, size, cudaMemcpyHostToDevice, stream, true);
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return in_context(__func__, [&](Machine& m) {
    m.copy(to, pointer(from), size, cudaMemcpyDeviceToHost, stream, true);
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return in_context(__func__, [&](Machine& m) {
    m.copy(pointer(to), pointer(from), size, cudaMemcpyDeviceToDevice, stream, true);
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return in_context(__func__, [&](Machine&) { cudaStreamCreateWithFlags(stream, flags); });
}

CUresult cuStreamDestroy(CUstream stream) {
  return in_context(__func__, [&](Machine& m) { m.streams.destroy(stream); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return in_context(__func__, [&](Machine& m) { m.wait_for_stream(stream); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return in_context(
      __func__, [&](Machine& m) { m.streams.queue_wait(m.stream(stream), event_of(event).point); });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return in_context(__func__, [&](Machine&) { cudaEventCreateWithFlags(event, flags); });
}

CUresult cuEventDestroy(CUevent event) {
  return in_context(__func__, [&](Machine&) { cudaEventDestroy(event); });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return in_context(__func__, [&](Machine& m) { m.record_event(event_of(event), stream); });
}

CUresult cuMemAllocHost(void** address, size_t size) {
  return in_context(__func__, [&](Machine&) { cudaMallocHost(address, size); });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  return in_context(__func__, [&](Machine&) { cudaLaunchHostFunc(stream, function, argument); });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  return in_context(__func__, [&](Machine& m) { m.streams.begin_capture(m.stream(stream)); });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return in_context(__func__, [&](Machine& m) {
    *status =
        m.stream(stream)->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return in_context(__func__, [&](Machine&) { cudaStreamEndCapture(stream, graph); });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* runnable, CUgraph graph, unsigned long long) {
  return in_context(__func__, [&](Machine&) { cudaGraphInstantiate(runnable, graph, 0); });
}

CUresult cuGraphLaunch(CUgraphExec runnable, CUstream stream) {
  return in_context(__func__, [&](Machine&) { cudaGraphLaunch(runnable, stream); });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return in_context(__func__, [&](Machine&) { cudaGraphDestroy(graph); });
}

CUresult cuGraphExecDestroy(CUgraphExec runnable) {
  return in_context(__func__, [&](Machine&) { cudaGraphExecDestroy(runnable); });
}

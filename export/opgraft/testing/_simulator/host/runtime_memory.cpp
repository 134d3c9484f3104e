// The runtime's functions for memory.
#include "host/machine.h"

using namespace simulator;

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return serve_runtime(__func__, [&](Machine& m) {
    *free = kDeviceBytes - m.memory.live_bytes();
    *total = kDeviceBytes;
  });
}

cudaError_t cudaMalloc(void** address, size_t size) {
  return serve_runtime(__func__, [&](Machine& m) { *address = m.allocate(size); });
}

cudaError_t cudaFree(void* address) {
  return serve_runtime(__func__, [&](Machine& m) { m.release(address); });
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  constexpr size_t kPage = 4096;
  return serve_runtime(__func__, [&](Machine& m) {
    *address = std::aligned_alloc(kPage, (size / kPage + 1) * kPage);
    m.pinned[static_cast<char*>(*address)] = size;
  });
}

cudaError_t cudaMallocHost(void** address, size_t size) { return cudaHostAlloc(address, size, 0); }

cudaError_t cudaFreeHost(void* address) {
  return serve_runtime(__func__, [&](Machine& m) {
    for (int device = 0; device < kDevices; ++device) m.streams.synchronise_device(device);
    if (address && !m.pinned.erase(static_cast<char*>(address))) fail("a bad free of host memory");
    std::free(address);
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  return serve_runtime(__func__, [&](Machine& m) {
    *attributes = {};
    if (const Allocation* found = m.memory.find(reinterpret_cast<uint64_t>(address), 1)) {
      attributes->type = cudaMemoryTypeDevice;
      attributes->device = found->device;
      attributes->devicePointer = const_cast<void*>(address);
    } else if (m.is_pinned(address)) {
      attributes->type = cudaMemoryTypeHost;
      attributes->hostPointer = const_cast<void*>(address);
    }
  });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  return serve_runtime(__func__, [&](Machine& m) { m.copy(to, from, size, kind, nullptr, false); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return serve_runtime(__func__, [&](Machine& m) { m.copy(to, from, size, kind, stream, true); });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemset(void* to, int value, size_t size) {
  return serve_runtime(__func__, [&](Machine& m) { m.fill(to, value, size, nullptr); });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  return serve_runtime(__func__, [&](Machine& m) { m.fill(to, value, size, stream); });
}

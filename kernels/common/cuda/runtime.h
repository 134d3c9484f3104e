// The host side of CUDA: error checks and the current device.
#pragma once

#include <cuda_runtime_api.h>

#include "core/error.h"

namespace opgraft::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report it again
  fail(Fault::kRuntime, "CUDA failed while ", doing, ": ", cudaGetErrorString(status));
}

inline int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "finding the current device");
  return device;
}

inline int multiprocessor_count() {
  int count = 0;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, current_device()),
        "counting multiprocessors");
  return count;
}

// Makes a device current, and puts the caller's back.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : previous_(current_device()), switched_(previous_ != device) {
    if (switched_) check(cudaSetDevice(device), "selecting the device");
  }
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (switched_) cudaSetDevice(previous_);
  }

 private:
  int previous_;
  bool switched_;
};

}  // namespace opgraft::cuda

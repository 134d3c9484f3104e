// Small pieces that CPU and CUDA kernels share.
#pragma once

#include <cstdint>

#include "core/call.h"

#ifdef __CUDACC__
#define OPGRAFT_PORTABLE __host__ __device__ __forceinline__
#else
#define OPGRAFT_PORTABLE inline
#endif
#define OPGRAFT_DEVICE __device__ __forceinline__

namespace opgraft {

OPGRAFT_PORTABLE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// An input with Role::kIndex or Role::kMask, whichever dtype it came in. An absent one is zeros.
class Integers {
 public:
  Integers(const Call& call, int input)
      : data_(call.inputs[input]), size_(static_cast<int>(size_of(call.problem.in[input].dtype))) {}

  OPGRAFT_PORTABLE int64_t operator[](int64_t i) const {
    if (size_ == 4) return static_cast<const int32_t*>(data_)[i];
    if (size_ == 8) return static_cast<const int64_t*>(data_)[i];
    return size_ ? static_cast<const uint8_t*>(data_)[i] : 0;
  }

 private:
  const void* data_;
  int size_;
};

// An input with Role::kReal beside data of type T. Each device's read() widens one element.
template <class T>
struct Reals {
  Reals(const Call& call, int input)
      : data(call.inputs[input]),
        narrow(size_of(call.problem.in[input].dtype) < sizeof(Wide<T>)),
        fill(static_cast<Wide<T>>(call.problem.op->input(input).when_absent.value_or(0))) {}

  const void* data;
  bool narrow;
  Wide<T> fill;  // stands for every element of an absent input
};

}  // namespace opgraft

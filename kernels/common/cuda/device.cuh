// What every CUDA kernel uses: launches, vector accesses, division and conversions.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "common/activation.h"
#include "common/cuda/intrinsics.cuh"
#include "common/cuda/runtime.h"
#include "common/portable.h"

#define OPGRAFT_DEVICE __device__ __forceinline__

namespace opgraft::cuda {

constexpr int kThreads = 256;  // in every block
// On each multiprocessor. Left to itself, the compiler spills registers to fit one block more.
constexpr int kLeastBlocks = 2;
constexpr int kWarpSize = 32;
constexpr int kWarps = kThreads / kWarpSize;
constexpr unsigned kAllLanes = 0xffffffff;
constexpr int kVectorBytes = 16;

template <class... Params, class... Args>
void launch(const Call& call, void (*kernel)(Params...), int64_t blocks, size_t shared_size,
            const Args&... args) {
  constexpr size_t kDefaultSharedLimit = 48 * 1024;
  if (blocks == 0) return;
  require(blocks <= INT32_MAX, "the tensor is too large for one launch");
  if (shared_size > kDefaultSharedLimit) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(shared_size)),
          "reserving shared memory");
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kThreads);
  config.dynamicSmemBytes = shared_size;
  config.stream = static_cast<cudaStream_t>(call.stream);
  check(cudaLaunchKernelEx(&config, kernel, args...), "launching a kernel");
}

inline void fill_bytes(const Call& call, void* data, int value, size_t size) {
  check(cudaMemsetAsync(data, value, size, static_cast<cudaStream_t>(call.stream)),
        "filling memory");
}

template <class Layout>
OPGRAFT_DEVICE Layout& shared() {
  return *static_cast<Layout*>(shared_bytes());
}

OPGRAFT_DEVICE int64_t global_thread() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

// kCount elements that move in one access.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  T at[kCount];
};

template <class T>
constexpr int kPerVector = kVectorBytes / sizeof(T);

template <int kSize>
using Bits = std::conditional_t<
    kSize == 16, uint4,
    std::conditional_t<kSize == 8, uint2, std::conditional_t<kSize == 4, uint32_t, uint16_t>>>;

// These go through a built-in vector type, which the compiler never splits.
template <int kCount, class T>
OPGRAFT_DEVICE Pack<T, kCount> load(const T* from) {
  const auto bits = *reinterpret_cast<const Bits<sizeof(T) * kCount>*>(from);
  Pack<T, kCount> pack;
  memcpy(&pack, &bits, sizeof pack);
  return pack;
}

template <int kCount, class T>
OPGRAFT_DEVICE void store(T* to, const Pack<T, kCount>& pack) {
  Bits<sizeof pack> bits;
  memcpy(&bits, &pack, sizeof pack);
  *reinterpret_cast<Bits<sizeof pack>*>(to) = bits;
}

// The largest power of two, up to 16, that divides every address and byte count.
inline int common_alignment(std::initializer_list<const void*> pointers,
                            std::initializer_list<int64_t> byte_counts = {}) {
  uint64_t bits = kVectorBytes;
  for (const void* pointer : pointers) bits |= reinterpret_cast<uintptr_t>(pointer);
  for (int64_t count : byte_counts) bits |= count;
  return static_cast<int>(bits & -bits);
}

// Calls fn with the number of elements, as a compile-time constant, in `alignment` bytes.
template <class T, int kCount = kPerVector<T>, class Fn>
void with_width(int alignment, Fn&& fn) {
  if constexpr (kCount > 1) {
    if (alignment < static_cast<int>(kCount * sizeof(T)))
      return with_width<T, kCount / 2>(alignment, fn);
  }
  fn(std::integral_constant<int, kCount>{});
}

template <class Int>
struct Division {
  Int quotient, remainder;
};

// Division of non-negative numbers by a multiplication (Granlund and Montgomery's method).
template <class Int>
class DividerOf {
 public:
  explicit DividerOf(int64_t by) : divisor_(static_cast<Int>(by > 0 ? by : 1)) {
    using Huge = unsigned __int128;
    while ((Huge{1} << shift_) < Huge(divisor_)) ++shift_;
    magic_ =
        static_cast<Unsigned>((((Huge{1} << shift_) - divisor_) << 8 * sizeof(Int)) / divisor_ + 1);
  }

  OPGRAFT_PORTABLE Int divisor() const { return divisor_; }

  OPGRAFT_DEVICE Division<Int> operator()(Int number) const {
    Unsigned high;
    if constexpr (sizeof(Int) == 8) {
      high = __umul64hi(number, magic_);
    } else {
      high = __umulhi(number, magic_);
    }
    const Int quotient = static_cast<Int>((high + number) >> shift_);
    return {quotient, number - quotient * divisor_};
  }

 private:
  using Unsigned = std::make_unsigned_t<Int>;
  Int divisor_;
  Unsigned magic_;
  int shift_ = 0;
};

using Divider = DividerOf<int64_t>;
using Divider32 = DividerOf<int32_t>;

OPGRAFT_DEVICE float to_float(float x) { return x; }

template <class T>
OPGRAFT_DEVICE T from_float(float x) {
  if constexpr (std::is_same_v<T, Half>) {
    return to_half(x);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return to_bfloat16(x);
  } else {
    return x;
  }
}

template <class T>
OPGRAFT_DEVICE float read(const Reals<T>& reals, int64_t i) {
  if (!reals.data) return reals.fill;
  if (sizeof(T) < sizeof(float) && reals.narrow)
    return to_float(static_cast<const T*>(reals.data)[i]);
  return static_cast<const float*>(reals.data)[i];
}

// Every lane gets the total, added in a fixed order.
OPGRAFT_DEVICE float warp_sum(float x) {
#pragma unroll
  for (int step = kWarpSize / 2; step > 0; step /= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

// NaN stays NaN.
template <int kCount>
OPGRAFT_DEVICE void activate(float (&x)[kCount], Activation activation) {
  if (activation == Activation::kSilu) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] = __fdividef(x[i], 1.f + __expf(-x[i]));
  } else if (activation != Activation::kNone) {
    const float top = activation == Activation::kRelu6 ? 6.f : INFINITY;
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] = x[i] < 0.f ? 0.f : x[i] > top ? top : x[i];
  }
}

}  // namespace opgraft::cuda

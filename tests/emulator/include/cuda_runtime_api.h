// The part of the CUDA runtime and of CUDA C++ that the kernels use, for a host compiler.
// There is no __shared__: kernels use dynamic shared memory, which the emulator poisons and guards.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <tuple>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum cudaMemcpyKind { cudaMemcpyDefault };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

extern dim3 threadIdx, blockIdx, gridDim;

namespace emulator {

enum class Order : int64_t { kForward, kBackward, kShuffled };

// Tests write the settings and read the counts.
struct State {
  Order order = Order::kForward;  // of blocks, warps and lanes
  int64_t seed = 0;
  int64_t ampere = 1;  // 0 takes Turing's paths
  int64_t launches = 0, mma_calls = 0, default_stream_calls = 0;
  int64_t dry_run = 0;    // 1 records grids and runs nothing
  int64_t grids[4] = {};  // blocks in the first launches
};
inline State state;

// Few, so that small tests reach persistent loops and large tiles.
constexpr int kMultiprocessors = 3;
constexpr int kDryRunMultiprocessors = 132;  // an H100's
constexpr int kLanes = 32;

[[noreturn]] void report(const char* fault);
cudaError_t allow_shared(const void* kernel, size_t bytes);
cudaError_t run_grid(const cudaLaunchConfig_t& config, const void* kernel,
                     const std::function<void()>& body);
void block_barrier(int line);
void* shared_memory();

// Each lane of the warp leaves a value, and gets all 32 once the others have arrived.
struct alignas(64) Slot {
  char bytes[64];
};
const Slot* exchange(const void* value, size_t size);

template <class T>
__attribute__((no_sanitize("address", "undefined"))) const T& in_slot(const Slot* slots, int lane) {
  static_assert(sizeof(T) <= sizeof(Slot));
  return *reinterpret_cast<const T*>(slots + lane);
}

inline int lane() { return threadIdx.x % kLanes; }

// A copy lands when its group is waited for.
void start_copy(void* to, const uint4& value);
void commit_copies();
void wait_copies(size_t pending_groups);

}  // namespace emulator

inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int device) {
  return device ? cudaErrorInvalidValue : cudaSuccess;
}
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = emulator::state.dry_run ? emulator::kDryRunMultiprocessors : emulator::kMultiprocessors;
  return cudaSuccess;
}
inline cudaError_t cudaMalloc(void** data, size_t size) {
  return posix_memalign(data, 256, size) ? cudaErrorInvalidValue : cudaSuccess;
}
inline cudaError_t cudaFree(void* data) { return std::free(data), cudaSuccess; }
inline cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  if (size) std::memcpy(to, from, size);
  return cudaSuccess;
}
inline cudaError_t cudaMemsetAsync(void* data, int value, size_t size, cudaStream_t stream) {
  emulator::state.default_stream_calls += !stream;
  if (size && !emulator::state.dry_run) std::memset(data, value, size);
  return cudaSuccess;
}
inline cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return *stream = reinterpret_cast<cudaStream_t>(stream), cudaSuccess;
}
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

template <class... Params>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Params...), cudaFuncAttribute, int bytes) {
  return emulator::allow_shared(reinterpret_cast<const void*>(kernel), bytes);
}

template <class... Params, class... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params...),
                               const Args&... args) {
  const std::tuple<Params...> params(args...);
  return emulator::run_grid(*config, reinterpret_cast<const void*>(kernel),
                            [&] { std::apply(kernel, params); });
}

inline void __syncthreads(int line = __builtin_LINE()) { emulator::block_barrier(line); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  if (mask != 0xffffffff) emulator::report("only whole-warp shuffles are emulated");
  return emulator::in_slot<T>(emulator::exchange(&value, sizeof value),
                              emulator::lane() ^ distance);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  if (mask != 0xffffffff) emulator::report("only whole-warp votes are emulated");
  const emulator::Slot* slots = emulator::exchange(&vote, sizeof vote);
  unsigned votes = 0;
  for (int i = 0; i < emulator::kLanes; ++i)
    votes |= unsigned{emulator::in_slot<bool>(slots, i)} << i;
  return votes;
}

// Threads switch only at barriers and exchanges, so these are atomic as they stand.
inline int atomicAdd(int* at, int value) { return (*at += value) - value; }
inline int atomicMax(int* at, int value) {
  const int old = *at;
  *at = old > value ? old : value;
  return old;
}

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf std::exp

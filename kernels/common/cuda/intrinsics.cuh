// All inline PTX and vendor types.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "core/dtype.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define OPGRAFT_AMPERE 1
#else
#define OPGRAFT_AMPERE 0
#endif

namespace opgraft::cuda {

// Whether bf16 and TF32 matrix instructions exist. Turing has only fp16 ones.
__device__ __forceinline__ constexpr bool has_ampere_mma() { return OPGRAFT_AMPERE; }

__device__ __forceinline__ float to_float(Half x) { return __half2float(__ushort_as_half(x.bits)); }

__device__ __forceinline__ float to_float(BFloat16 x) {
  return __uint_as_float(uint32_t{x.bits} << 16);
}

// Rounds two floats to the nearest 16-bit values, with `low` in the low half.
template <class T>
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<T, Half>) {
    const __half2_raw pair = __floats2half2_rn(low, high);
    memcpy(&word, &pair, sizeof word);
  } else {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    memcpy(&word, &pair, sizeof word);
  }
  return word;
}

// One store to global memory. nvcc splits a computed uint4 into four.
__device__ __forceinline__ void store_words(void* to, const uint32_t (&w)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(__cvta_generic_to_global(to)),
               "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
               : "memory");
}

__device__ __forceinline__ void store_words(void* to, const uint32_t (&w)[2]) {
  asm volatile("st.global.v2.b32 [%0], {%1,%2};" ::"l"(__cvta_generic_to_global(to)), "r"(w[0]),
               "r"(w[1])
               : "memory");
}

// NaN stays NaN in both, and neither branches.
__device__ __forceinline__ float at_least(float x, float low) {
#if OPGRAFT_AMPERE
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(low));
  return x;
#else
  return x < low ? low : x;
#endif
}

__device__ __forceinline__ float at_most(float x, float high) {
#if OPGRAFT_AMPERE
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(high));
  return x;
#else
  return x > high ? high : x;
#endif
}

// a * b + c, on pairs of fp16 numbers.
__device__ __forceinline__ uint32_t multiply_add_halves(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// To global memory, aligned to the size of `x`. Hopper adds four floats in one operation, which
// CUDA 12.0 cannot spell.
template <int kCount>
__device__ __forceinline__ void add_atomically(float* to, const float (&x)[kCount]) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
  if constexpr (kCount == 4) {
    atomicAdd(reinterpret_cast<float4*>(to), make_float4(x[0], x[1], x[2], x[3]));
  } else
#endif
  {
#pragma unroll
    for (int i = 0; i < kCount; ++i) atomicAdd(to + i, x[i]);
  }
}

// The block's dynamic shared memory. Kernels use no other kind.
__device__ __forceinline__ void* shared_bytes() {
  extern __shared__ __align__(128) unsigned char dynamic_shared[];
  return dynamic_shared;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a 16-byte copy to shared memory. If not `valid` it writes zeros and reads nothing.
__device__ __forceinline__ void copy_async(void* to, const void* from, bool valid) {
#if OPGRAFT_AMPERE
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
#else
  *static_cast<uint4*>(to) = valid ? *static_cast<const uint4*>(from) : uint4{};
#endif
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() {
#if OPGRAFT_AMPERE
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most kPending of this thread's groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wait_copies() {
#if OPGRAFT_AMPERE
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Lanes 8m to 8m + 7 name the 16-byte rows of matrix m. Lane l gets word l % 4 of row l / 4 of
// each.
__device__ __forceinline__ void load_matrices(uint32_t (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row))
               : "memory");
}

__device__ __forceinline__ uint32_t round_to_tf32(uint32_t bits) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900  // where the other rounding takes three steps
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#elif OPGRAFT_AMPERE
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}

#define OPGRAFT_MMA(shape, type)                                   \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// c (16 x 8) += a (16 rows of 32 bytes) times the transpose of b (8 rows of 32 bytes), across the
// warp. With g = lane / 4 and t = lane % 4: a holds word t of rows g and g + 8, then word t + 4 of
// the same; b0 and b1 are words t and t + 4 of row g; c is columns 2t and 2t + 1 of rows g and
// g + 8. T = float means TF32.
template <class T>
__device__ __forceinline__ void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
#if OPGRAFT_AMPERE
  if constexpr (std::is_same_v<T, Half>) {
    OPGRAFT_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    OPGRAFT_MMA("m16n8k16", "bf16");
  } else {
    OPGRAFT_MMA("m16n8k8", "tf32");
  }
#else
  if constexpr (std::is_same_v<T, Half>) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
          "{%0,%1,%2,%3};"
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    }
  } else {
    __trap();  // callers check has_ampere_mma()
  }
#endif
}

#undef OPGRAFT_MMA

}  // namespace opgraft::cuda

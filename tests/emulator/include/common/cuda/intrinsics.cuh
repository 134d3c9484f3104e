// The host twin of kernels/common/cuda/intrinsics.cuh. Fragment layouts follow the PTX manual's
// sections on mma.m16n8k16, mma.m16n8k8 and ldmatrix.
#pragma once

#include <cuda_runtime_api.h>

#include "core/dtype.h"

namespace opgraft::cuda {

template <class To, class From>
To bits_as(const From& from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline bool has_ampere_mma() { return emulator::state.ampere; }

inline float to_float(Half x) { return bits_as<_Float16>(x); }
inline float to_float(BFloat16 x) { return bits_as<float>(uint32_t{x.bits} << 16); }

template <class T>
uint32_t round_pair(float low, float high) {
  const auto round = [](float x) -> uint32_t {
    if (std::is_same_v<T, Half>) return bits_as<uint16_t>(static_cast<_Float16>(x));
    const uint32_t bits = bits_as<uint32_t>(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

inline void store_words(void* to, const uint32_t (&w)[4]) {
  *static_cast<uint4*>(to) = bits_as<uint4>(w);
}
inline void store_words(void* to, const uint32_t (&w)[2]) {
  *static_cast<uint2*>(to) = bits_as<uint2>(w);
}

inline uint32_t multiply_add_halves(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [](uint32_t word, int shift) {
    return to_float(Half{static_cast<uint16_t>(word >> shift)});
  };
  return round_pair<Half>(half(a, 0) * half(b, 0) + half(c, 0),
                          half(a, 16) * half(b, 16) + half(c, 16));
}

template <int kCount>
void add_atomically(float* to, const float (&x)[kCount]) {
  if (reinterpret_cast<uintptr_t>(to) % sizeof x) emulator::report("misaligned address");
  for (int i = 0; i < kCount; ++i) to[i] += x[i];
}

inline void* shared_bytes() { return emulator::shared_memory(); }

inline void copy_async(void* to, const void* from, bool valid) {
  const uint4 value = valid ? *static_cast<const uint4*>(from) : uint4{};
  // The target holds poison until the copy's group is waited for.
  *static_cast<uint4*>(to) = has_ampere_mma() ? uint4{~0u, ~0u, ~0u, ~0u} : value;
  if (has_ampere_mma()) emulator::start_copy(to, value);
}

inline void commit_copies() { emulator::commit_copies(); }

template <int kPending>
void wait_copies() {
  emulator::wait_copies(kPending);
}

inline void load_matrices(uint32_t (&r)[4], const void* row) {
  const uint4 own = *static_cast<const uint4*>(row);
  const emulator::Slot* rows = emulator::exchange(&own, sizeof own);
  const int lane = emulator::lane();
  for (int m = 0; m < 4; ++m)
    r[m] = emulator::in_slot<uint32_t[4]>(rows, 8 * m + lane / 4)[lane % 4];
}

inline uint32_t round_to_tf32(uint32_t bits) {
  return (bits & 0x7f800000) == 0x7f800000 ? bits : (bits + 0x1000) & 0xffffe000;
}

template <class T>
__attribute__((no_sanitize("address", "undefined"))) void mma(float (&c)[4], const uint32_t (&a)[4],
                                                              uint32_t b0, uint32_t b1) {
  if (!std::is_same_v<T, Half> && !has_ampere_mma()) emulator::report("Turing has no such mma");
  constexpr int kPerWord = 4 / sizeof(T);
  using Fragments = float[6][kPerWord];
  Fragments own;
  const uint32_t words[6] = {a[0], a[1], a[2], a[3], b0, b1};
  for (int w = 0; w < 6; ++w) {
    if constexpr (kPerWord == 1) {
      own[w][0] = bits_as<float>(words[w] & 0xffffe000);  // the hardware ignores the low bits
    } else {
      for (int e = 0; e < 2; ++e)
        own[w][e] = to_float(T{static_cast<uint16_t>(words[w] >> 16 * e)});
    }
  }
  const emulator::Slot* all = emulator::exchange(&own, sizeof own);
  const int g = emulator::lane() / 4, t = emulator::lane() % 4;
  for (int i = 0; i < 4; ++i) {
    const int lower = i / 2, column = 2 * t + i % 2;
    for (int word = 0; word < 8; ++word) {
      const Fragments& left = emulator::in_slot<Fragments>(all, 4 * g + word % 4);
      const Fragments& right = emulator::in_slot<Fragments>(all, 4 * column + word % 4);
      for (int e = 0; e < kPerWord; ++e)
        c[i] += left[word / 4 * 2 + lower][e] * right[4 + word / 4][e];
    }
  }
  ++emulator::state.mma_calls;
}

}  // namespace opgraft::cuda

#define OPGRAFT_AMPERE 1

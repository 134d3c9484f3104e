// Elements that move in one access of up to 16 bytes, and their conversion to and from float.
#pragma once

#include <cstring>
#include <initializer_list>

#include "common/cuda/intrinsics.cuh"
#include "common/portable.h"

namespace opgraft::cuda {

constexpr int kVectorBytes = 16;

template <class T>
constexpr int kPerVector = kVectorBytes / sizeof(T);

template <int kSize>
using Bits = std::conditional_t<
    kSize == 16, uint4,
    std::conditional_t<kSize == 8, uint2, std::conditional_t<kSize == 4, uint32_t, uint16_t>>>;

OPGRAFT_DEVICE float to_float(float x) { return x; }

template <class T>
OPGRAFT_DEVICE T from_float(float x) {
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else {
    return {static_cast<uint16_t>(round_pair<T>(x, 0.f))};
  }
}

// Held as whole registers. As an array of 16-bit elements it would be unpacked where it is loaded,
// and the thread would wait there instead of issuing its next load.
template <class T, int kCount>
struct Pack {
  static constexpr int kBytes = sizeof(T) * kCount, kPerWord = 4 / sizeof(T);

  OPGRAFT_DEVICE T operator[](int i) const {
    const Bits<sizeof(T)> bits = words[i / kPerWord] >> i % kPerWord * 16;
    T value;
    memcpy(&value, &bits, sizeof value);
    return value;
  }

  // Element i must still be zero.
  OPGRAFT_DEVICE void set(int i, T value) {
    Bits<sizeof(T)> bits;
    memcpy(&bits, &value, sizeof value);
    words[i / kPerWord] |= uint32_t{bits} << i % kPerWord * 16;
  }

  uint32_t words[(kBytes + 3) / 4] = {};
};

template <class T, int kCount>
OPGRAFT_DEVICE Pack<T, kCount> from_floats(const float (&x)[kCount]) {
  Pack<T, kCount> pack;
#pragma unroll
  for (int i = 0; i < kCount; i += pack.kPerWord) {
    if constexpr (sizeof(T) == 2 && kCount > 1) {
      pack.words[i / 2] = round_pair<T>(x[i], x[i + 1]);
    } else {
      pack.set(i, from_float<T>(x[i]));
    }
  }
  return pack;
}

template <int kCount, class T>
OPGRAFT_DEVICE Pack<T, kCount> load(const T* from) {
  const auto bits = *reinterpret_cast<const Bits<sizeof(T) * kCount>*>(from);
  Pack<T, kCount> pack;
  if constexpr (sizeof bits <= 4) {
    pack.words[0] = bits;
  } else {
    memcpy(pack.words, &bits, sizeof bits);
  }
  return pack;
}

// To global memory.
template <int kCount, class T>
OPGRAFT_DEVICE void store(T* to, const Pack<T, kCount>& pack) {
  if constexpr (sizeof(T) * kCount > 4) {
    store_words(to, pack.words);
  } else {
    *reinterpret_cast<Bits<sizeof(T) * kCount>*>(to) = pack.words[0];
  }
}

// The largest power of two, up to 16, that divides every address and byte count.
inline int common_alignment(std::initializer_list<const void*> pointers,
                            std::initializer_list<int64_t> byte_counts = {}) {
  uint64_t bits = kVectorBytes;
  for (const void* pointer : pointers) bits |= reinterpret_cast<uintptr_t>(pointer);
  for (int64_t count : byte_counts) bits |= count;
  return static_cast<int>(bits & -bits);
}

template <class T, size_t kCount>
bool vector_aligned(T* const (&pointers)[kCount]) {
  return std::all_of(pointers, pointers + kCount,
                     [](T* each) { return common_alignment({each}) == kVectorBytes; });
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

}  // namespace opgraft::cuda

// The bits of 16-bit floating-point numbers.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace simulator {

inline float from_f16(uint16_t bits) { return std::bit_cast<_Float16>(bits); }

inline float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Both round to the nearest, and ties to even.
template <class T>
uint16_t to_f16(T x) {
  return std::isnan(x) ? 0x7fff : std::bit_cast<uint16_t>(static_cast<_Float16>(x));
}

inline uint16_t to_bf16(float x) {
  const uint32_t bits = std::bit_cast<uint32_t>(x);
  return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline uint32_t pair_of(uint16_t low, uint16_t high) { return low | uint32_t{high} << 16; }

}  // namespace simulator

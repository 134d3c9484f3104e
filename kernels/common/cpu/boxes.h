// Boxes in vectors, one to a lane.
#pragma once

#include <array>

#include "common/boxes.h"
#include "common/cpu/simd.h"

namespace opgraft::OPGRAFT_ISA {

template <template <class> class Box, class T>
Box<Wide<T>> read_box(const T* all, int64_t index, bool clockwise) {
  constexpr int kCount = Box<Wide<T>>::kCoordinates;
  Wide<T> at[kCount];
  for (int i = 0; i < kCount; ++i) at[i] = to_wide(all[index * kCount + i]);
  return Box<Wide<T>>::of(at, clockwise);
}

template <template <class> class Box, class Real>
OPGRAFT_INLINE void set_lane(Box<Vec<Real>>& boxes, int lane, const Box<Real>& box) {
  for (size_t field = 0; field < sizeof box; field += sizeof(Real)) {
    std::memcpy(reinterpret_cast<char*>(&boxes) + field * kLanes<Real> + lane * sizeof(Real),
                reinterpret_cast<const char*>(&box) + field, sizeof(Real));
  }
}

template <template <class> class Box, class Real>
OPGRAFT_INLINE Box<Vec<Real>> in_every_lane(const Box<Real>& box) {
  constexpr int kFields = sizeof box / sizeof(Real);
  const auto fields = bits_as<std::array<Real, kFields>>(box);
  Vec<Real> vectors[kFields];
  for (int i = 0; i < kFields; ++i) vectors[i] = splat(fields[i]);
  return bits_as<Box<Vec<Real>>>(vectors);
}

}  // namespace opgraft::OPGRAFT_ISA

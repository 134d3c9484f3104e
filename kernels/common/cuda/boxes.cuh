#pragma once

#include "common/boxes.h"
#include "common/cuda/device.cuh"

namespace opgraft::cuda {

template <class Box, class T>
OPGRAFT_DEVICE Box read_box(const T* all, int64_t index, bool clockwise) {
  float at[Box::kCoordinates];
#pragma unroll
  for (int i = 0; i < Box::kCoordinates; ++i) at[i] = to_float(all[index * Box::kCoordinates + i]);
  return Box::of(at, clockwise);
}

}  // namespace opgraft::cuda

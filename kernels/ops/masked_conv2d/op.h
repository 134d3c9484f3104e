// Masked convolution: zero-padded convolution plus bias where mask > 0, and exactly 0 elsewhere.
//
// The active output pixels are compacted into a list, and their patches are gathered straight into
// a matrix product. A dense mask is bound by arithmetic, a sparse one by reading the input and
// zeroing the output.
#pragma once

#include "common/convolution.h"

namespace opgraft {

OPGRAFT_DECLARE_KERNELS(masked_conv2d)

namespace masked {

enum Input { kInput, kMask, kWeight, kBias };

struct Geometry : conv::Geometry {
  explicit Geometry(const Problem& problem)
      : conv::Geometry(problem, problem.in[kWeight], {problem.in[kMask][1], problem.in[kMask][2]}),
        mask_stride(problem.in[kMask][0] == 1 ? 0 : out.plane()) {}

  int64_t mask_stride;
};

struct CpuScratch {
  CpuScratch(const Problem& problem, Workspace& space) {
    const DType type = problem.data_type();
    active = space.take<int32_t>(Geometry(problem).pixels());
    wide_weights = space.take<float>(type == wide(type) ? 0 : problem.in[kWeight].count());
  }

  int32_t* active;
  float* wide_weights;  // only beside 16-bit data
};

struct CudaScratch {
  CudaScratch(const Geometry& g, DType type, Workspace& space)
      : count(space.take<int32_t>(1)),
        active(space.take<int32_t>(g.pixels())),
        packed(g, type, 1, space) {}

  int32_t *count, *active;
  conv::Packed packed;
};

}  // namespace masked
}  // namespace opgraft

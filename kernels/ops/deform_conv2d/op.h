// Deformable convolution: each tap is a bilinear sample at its usual place plus an offset, times a
// mask. Samples are zero outside the image.
//
// Forward, the input is laid out with channels last, so that a corner is a run of channels, and the
// samples go straight into the gather-GEMM. Arithmetic bounds it. The backward kernel does the part
// that lies between two matrix products, which PyTorch runs.
#pragma once

#include <numeric>

#include "common/bilinear.h"
#include "common/convolution.h"

namespace opgraft {

OPGRAFT_DECLARE_KERNELS(deform_conv2d)
OPGRAFT_DECLARE_KERNELS(deform_conv2d_backward)

namespace deform {

enum Input { kInput, kOffset, kWeight, kMask, kBias, kGradColumns = kBias };
enum Gradient { kGradInput, kGradOffset, kGradMask, kColumns };

struct Geometry : conv::Geometry {
  explicit Geometry(const Problem& problem)
      : conv::Geometry(problem, problem.in[kWeight],
                       {problem.in[kOffset][2], problem.in[kOffset][3]}),
        offset_groups(static_cast<int>(problem.attrs.integer("offset_groups"))),
        offset_channels(static_cast<int>(in.channels / offset_groups)),
        group_segments(offset_groups / std::gcd(groups, offset_groups)) {}

  int64_t samples() const { return pixels() * taps() * offset_groups; }

  // The number of a plane of the mask. Planes 2p and 2p + 1 of the offset go with it.
  OPGRAFT_PORTABLE int64_t plane_of(int64_t image, int offset_group, int tap) const {
    return (image * offset_groups + offset_group) * taps() + tap;
  }

  int offset_groups, offset_channels;
  int group_segments;  // the channels of a segment share a group and an offset group
};

// Where a tap samples, and what multiplies the sample. Each device has its own `read`.
template <class Real>
struct Tap {
  Sample<Real> sample;
  Real scale;
};

template <class T>
struct Offsets {
  explicit Offsets(const Call& call) : offset(call, kOffset), mask(call, kMask) {}

  // For output pixel `at` of a plane, whose tap would lie at (y, x).
  template <class Read>
  OPGRAFT_PORTABLE Tap<Wide<T>> tap(const conv::Geometry& g, int64_t plane, int at, int y, int x,
                                    Read read) const {
    const int64_t size = g.out.plane(), first = plane * size;
    return {
        {y + read(offset, 2 * first + at), x + read(offset, 2 * first + size + at), g.in.h, g.in.w},
        read(mask, first + at)};
  }

  Reals<T> offset, mask;
};

struct CpuScratch {
  CpuScratch(const Problem& problem, Workspace& space)
      : weights(space.take<char>(problem.in[kWeight].count() * size_of(wide(problem.data_type())))),
        input(space.take<char>(
            problem.attrs.integer("channels_last") ? 0 : problem.in[kInput].bytes())) {}

  void* weights;  // [O, kh, kw, C / groups], wide
  void* input;    // [N, H, W, C]
};

struct CudaScratch {
  CudaScratch(const Problem& problem, Workspace& space)
      : CudaScratch(Geometry(problem), problem.data_type(), space) {}
  CudaScratch(const Geometry& g, DType type, Workspace& space)
      : packed(g, type, g.group_segments, space), positions(space.take<conv::Chunk>(g.samples())) {}

  conv::Packed packed;
  conv::Chunk* positions;  // where each tap samples, in the mask's layout
};

}  // namespace deform
}  // namespace opgraft

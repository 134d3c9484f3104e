// Temporal interlace: y[t] = gate[t] * ((1 - f) * x[t - k] + f * x[t - k - 1]) for each group of
// channels, with k = floor(offset), f = offset - k, and zeros outside the clip.
//
// A frame is G runs of interlaced channels, then the channels that pass through. Kernels walk
// along time, so that each frame is fetched once. It is bound by memory bandwidth.
//
// Backward, for each source frame u:
//   dx[u] = (1 - f) * gate[u + k] * dy[u + k] + f * gate[u + k + 1] * dy[u + k + 1]
//   near[u] = sum(dy[u + k] * x[u]),  far[u] = sum(dy[u + k + 1] * x[u])
//   dgate[t] = (1 - f) * near[t - k] + f * far[t - k - 1]
//   doffset = sum over t of gate[t] * (far[t - k - 1] - near[t - k])
// Each piece of a run leaves its share of near and far in the workspace, and a second pass adds
// them in a fixed order.
#pragma once

#include <cmath>

#include "common/portable.h"
#include "core/call.h"

namespace opgraft {

OPGRAFT_DECLARE_KERNELS(temporal_interlace)
OPGRAFT_DECLARE_KERNELS(temporal_interlace_backward)

namespace interlace {

enum Input { kInput, kOffset, kGate, kGradOutput };
enum Gradient { kGradInput, kGradOffset, kGradGate };

// Elements of a run that share one partial sum.
constexpr int64_t kCpuPiece = 4096, kCudaPiece = 256;

// Sizes are in elements.
struct Geometry {
  explicit Geometry(const Problem& problem) {
    const Spec& x = problem.in[kInput];
    const int64_t channels = problem.attrs.integer("channels");
    clips = x[0];
    frames = x[1];
    groups = problem.in[kOffset][1];
    frame = x.count(2);
    run = (channels ? channels : x[2]) / groups * x[3];
  }

  int64_t clips, frames, groups, frame, run;
};

// How backward cuts a frame: `per_run` pieces for each group, then pieces that pass through.
struct Pieces {
  Pieces(const Geometry& g, int64_t size)
      : size(size),
        per_run(ceil_div(g.run, size)),
        per_frame(g.groups * per_run + ceil_div(g.frame - g.groups * g.run, size)),
        partial_count(g.clips * g.groups * g.frames * 2 * per_run) {}

  struct Range {
    int64_t group;  // G where channels pass through
    int64_t index, first, last;
  };

  OPGRAFT_PORTABLE Range range(const Geometry& g, int64_t piece) const {
    const int64_t group = piece < g.groups * per_run ? piece / per_run : g.groups;
    const int64_t index = piece - group * per_run, first = group * g.run + index * size;
    const int64_t end = group < g.groups ? (group + 1) * g.run : g.frame;
    return {group, index, first, first + size < end ? first + size : end};
  }

  // Where near[u] starts for the pair `row` = n * G + group. far[u] is per_run further on.
  OPGRAFT_PORTABLE int64_t partial(const Geometry& g, int64_t row, int64_t u) const {
    return (row * g.frames + u) * 2 * per_run;
  }

  int64_t size, per_run, per_frame, partial_count;
};

template <class Real>
struct Tap {
  // k is clamped to where both frames are outside the clip. An offset that is not finite gives NaN.
  OPGRAFT_PORTABLE Tap(Real offset, int64_t frames) {
    const Real whole = std::floor(offset), limit = static_cast<Real>(frames + 1);
    k = whole > -limit && whole < limit ? static_cast<int64_t>(whole) : frames + 1;
    far = offset - whole;
    near = 1 - far;
  }

  int64_t k;
  Real near, far;
};

OPGRAFT_PORTABLE bool inside(int64_t t, int64_t frames) { return t >= 0 && t < frames; }

}  // namespace interlace
}  // namespace opgraft

// TIN shift: y[n, t, c, p] = x[n, t - shift[n, c / (C / G)], c, p], or 0 outside the clip.
//
// The channels of one group in one frame are contiguous, so the tensor is N * T * G runs, each
// copied or zeroed whole. It is bound by memory bandwidth.
#pragma once

#include "common/portable.h"
#include "core/call.h"

namespace opgraft {

OPGRAFT_DECLARE_KERNELS(tin_shift)

namespace tin {

enum Input { kInput, kShift };

struct Geometry {
  explicit Geometry(const Problem& problem)
      : frames(problem.in[kInput][1]),
        groups(problem.in[kShift][1]),
        runs(problem.in[kInput].count(0, 2) * groups),
        run_bytes(problem.in[kInput].count(2) / groups * size_of(problem.data_type())) {}

  int64_t frames, groups, runs, run_bytes;
};

// Whether frame t - shift exists. Written so that no shift overflows.
OPGRAFT_PORTABLE bool inside(int64_t t, int64_t shift, int64_t frames) {
  return shift <= t && shift > t - frames;
}

}  // namespace tin
}  // namespace opgraft

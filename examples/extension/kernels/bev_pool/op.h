// BEV pooling: output[ranks_bev[i]] += depth[ranks_depth[i]] * feat[ranks_feat[i]], in rows of C.
//
// Points are sorted by cell, and an interval is one cell's run of them. So each row of the output
// is summed in registers and written once. It is bound by the gathers of feature rows.
#pragma once

#include "common/portable.h"

namespace opgraft {

OPGRAFT_DECLARE_KERNELS(bev_pool)
OPGRAFT_DECLARE_KERNELS(bev_pool_backward)

namespace bev {

// The backward operator has the output's gradient in place of the intervals.
enum Input {
  kDepth,
  kFeat,
  kRanksDepth,
  kRanksFeat,
  kRanksBev,
  kStarts,
  kLengths,
  kGrad = kStarts
};

struct Points {
  Points(const Call& call, const Spec& grid)
      : depth(call, kRanksDepth),
        row(call, kRanksFeat),
        cell(call, kRanksBev),
        count(call.problem.in[kRanksBev][0]),
        depths(call.problem.in[kDepth].count()),
        rows(call.problem.in[kFeat].count(0, 4)),
        cells(grid.count(0, 4)),
        channels(grid[4]) {}

  Integers depth, row, cell;
  int64_t count, depths, rows, cells, channels;
};

OPGRAFT_PORTABLE bool below(int64_t index, int64_t size) {
  return uint64_t(index) < uint64_t(size);
}

// The CPU's backward kernel sorts the points by feature row.
struct Sorted {
  Sorted(const Problem& problem, Workspace& space)
      : ends(space.take<int32_t>(problem.in[kFeat].count(0, 4) + 1)),
        order(space.take<int32_t>(problem.in[kRanksBev][0])),
        products(space.take<double>(problem.in[kRanksBev][0])) {}

  int32_t *ends, *order;
  double* products;  // each point's share of the depth's gradient
};

}  // namespace bev
}  // namespace opgraft

// A row is summed in tiles of up to kMostVectors registers. The backward kernel first sorts the
// points by feature row, so that it too writes each row once, and needs no atomics.
#include <atomic>

#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"
#include "op.h"

namespace opgraft::OPGRAFT_ISA {
namespace {

using namespace bev;

constexpr int kMostVectors = 6;  // the backward kernel holds two tiles, in 16 registers on AVX2
constexpr int64_t kRowsInATask = 128;

// kCount vectors of a row, of which the last may be short.
template <class T, int kCount>
struct Tile {
  template <class Fn>
  OPGRAFT_INLINE void each(Fn fn) const {
#pragma GCC unroll 8
    for (int v = 0; v < kCount - 1; ++v) fn(v, first + v * kLanes<T>, Whole{});
    const int64_t last = first + (kCount - 1) * kLanes<T>;
    last_lanes == kLanes<T> ? fn(kCount - 1, last, Whole{}) : fn(kCount - 1, last, last_lanes);
  }

  static constexpr int kVectors = kCount;
  int64_t first;
  int last_lanes;
};

template <class T, int kCount = kMostVectors, class Fn>
void for_each_tile(int64_t channels, Fn fn, int64_t first = 0) {
  for (; channels - first > (kCount - 1) * kLanes<T>; first += kCount * kLanes<T>) {
    const int64_t left = channels - first - (kCount - 1) * kLanes<T>;
    fn(Tile<T, kCount>{first, static_cast<int>(std::min<int64_t>(left, kLanes<T>))});
  }
  if constexpr (kCount > 1) for_each_tile<T, kCount - 1>(channels, fn, first);
}

// Tasks cannot throw, so they only note the first item that is wrong. Gives it, or -1.
template <class Sound>
int64_t first_unsound(const Call& call, int64_t count, int64_t item_bytes, Sound sound) {
  std::atomic<int64_t> found = count;
  parallel_ranges(call, count, item_bytes, [&](int64_t i, int64_t last) {
    while (i < last && sound(i)) ++i;
    for (int64_t seen = found; i < last && i < seen;) found.compare_exchange_weak(seen, i);
  });
  return found == count ? -1 : found.load();
}

void check_ranks(const Call& call, const Points& p) {
  const int64_t i = first_unsound(call, p.count, 4, [&](int64_t i) {
    return below(p.depth[i], p.depths) & below(p.row[i], p.rows) & below(p.cell[i], p.cells);
  });
  if (i < 0) return;
  fail(Fault::kIndex, "expected ranks below ", p.depths, ", ", p.rows, " and ", p.cells, ", got ",
       p.depth[i], ", ", p.row[i], " and ", p.cell[i], " at point ", i);
}

void check_intervals(const Call& call, const Points& p, int64_t count) {
  const Integers starts(call, kStarts), lengths(call, kLengths);
  const int64_t k = first_unsound(call, count, 64, [&](int64_t k) {
    const int64_t start = starts[k], end = k + 1 < count ? starts[k + 1] : p.count;
    if (!below(start, p.count) || end <= start || end > p.count || lengths[k] != end - start)
      return false;
    bool sound = k == 0 ? start == 0 : start > 0 && p.cell[start - 1] < p.cell[start];
    for (int64_t i = start + 1; i < end; ++i) sound &= p.cell[i] == p.cell[start];
    return sound;
  });
  require(k < 0 && (count > 0 || p.count == 0), "expected the intervals to be the runs of equal ",
          "cells in a sorted ranks_bev, which fails at interval ", std::max<int64_t>(k, 0));
}

template <class T>
void pool(const Call& call) {
  const Points p(call, call.problem.out[0]);
  const int64_t intervals = call.problem.in[kStarts][0], channels = p.channels;
  check_ranks(call, p);
  check_intervals(call, p, intervals);
  const Integers starts(call, kStarts), lengths(call, kLengths);
  const Reals<T> depth(call, kDepth);
  const T* feat = call.in<T>(kFeat);
  T* output = call.out<T>(0);
  const auto cell_after = [&](int64_t k) { return k < 0 ? 0 : p.cell[starts[k]] + 1; };

  parallel_for(call, ceil_div(intervals, kRowsInATask), [&](int64_t task) {
    const int64_t first = task * kRowsInATask, last = std::min(first + kRowsInATask, intervals);
    for (int64_t k = first, next = cell_after(first - 1); k < last; ++k) {
      const int64_t start = starts[k], end = start + lengths[k], cell = p.cell[start];
      std::fill(output + next * channels, output + cell * channels, T{});
      next = cell + 1;
      for_each_tile<T>(channels, [&](auto tile) {
        Vec<T> sums[tile.kVectors] = {};
        for (int64_t i = start; i < end; ++i) {
          const Wide<T> weight = read(depth, p.depth[i]);
          const T* row = feat + p.row[i] * channels;
          tile.each(
              [&](int v, int64_t c, auto lanes) { sums[v] += weight * load(row + c, lanes); });
        }
        tile.each([&](int v, int64_t c, auto lanes) {
          store(output + cell * channels + c, sums[v], lanes);
        });
      });
    }
  });
  const int64_t rest = cell_after(intervals - 1);
  fill_zeros(call, output + rest * channels, (p.cells - rest) * channels * sizeof(T));
}

// A counting sort. Afterwards row r has the points from ends[r - 1], or 0, up to ends[r].
void sort_by_row(const Points& p, const Sorted& sorted) {
  std::fill_n(sorted.ends, p.rows + 1, 0);
  for (int64_t i = 0; i < p.count; ++i) ++sorted.ends[p.row[i] + 1];
  for (int64_t row = 0; row < p.rows; ++row) sorted.ends[row + 1] += sorted.ends[row];
  for (int32_t i = 0; i < p.count; ++i) sorted.order[sorted.ends[p.row[i]]++] = i;
}

template <class T>
void spread(const Call& call) {
  const Points p(call, call.problem.in[kGrad]);
  check_ranks(call, p);
  Workspace space(call.workspace);
  const Sorted sorted(call.problem, space);
  sort_by_row(p, sorted);
  const Reals<T> depth(call, kDepth);
  const T *feat = call.in<T>(kFeat), *grad = call.in<T>(kGrad);
  Wide<T>*grad_depth = call.out<Wide<T>>(0), *grad_feat = call.out<Wide<T>>(1);

  parallel_for(call, ceil_div(p.rows, kRowsInATask), [&](int64_t task) {
    for (int64_t row = task * kRowsInATask; row < std::min((task + 1) * kRowsInATask, p.rows);
         ++row) {
      const int64_t start = row ? sorted.ends[row - 1] : 0, end = sorted.ends[row];
      std::fill(sorted.products + start, sorted.products + end, 0);
      for_each_tile<T>(p.channels, [&](auto tile) {
        Vec<T> own[tile.kVectors], sums[tile.kVectors] = {};
        tile.each([&](int v, int64_t c, auto lanes) {
          own[v] = load(feat + row * p.channels + c, lanes);
        });
        for (int64_t at = start; at < end; ++at) {
          const int64_t i = sorted.order[at];
          const Wide<T> weight = read(depth, p.depth[i]);
          const T* from = grad + p.cell[i] * p.channels;
          Vec<T> product = {};
          tile.each([&](int v, int64_t c, auto lanes) {
            const Vec<T> g = load(from + c, lanes);
            sums[v] += weight * g;
            product += own[v] * g;
          });
          sorted.products[at] += sum_lanes(product);
        }
        tile.each([&](int v, int64_t c, auto lanes) {
          store(grad_feat + row * p.channels + c, sums[v], lanes);
        });
      });
    }
  });
  fill_zeros(call, grad_depth, p.depths * sizeof(Wide<T>));
  for (int64_t at = 0; at < p.count; ++at)
    grad_depth[p.depth[sorted.order[at]]] += sorted.products[at];
}

}  // namespace

void bev_pool(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&](auto type) { pool<decltype(type)>(call); });
}

void bev_pool_backward(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&](auto type) { spread<decltype(type)>(call); });
}

}  // namespace opgraft::OPGRAFT_ISA

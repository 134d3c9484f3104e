// A task works out the sources of a strip of outputs once, and gathers it from several channels.
#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"
#include "ops/masked_columns/op.h"

namespace opgraft::OPGRAFT_ISA {
namespace {

using namespace columns;

constexpr int kStrip = 1024, kChannelsPerTask = 32;

void check(const Positions& positions) {
  for (int64_t q = 0; q < positions.count; ++q) {
    if (positions.valid(q)) continue;
    fail(Fault::kIndex, "expected positions inside ", positions.grid.h, " x ", positions.grid.w,
         ", got (", positions.rows[q], ", ", positions.cols[q], ") at index ", q);
  }
}

template <class T, class Map>
void gather(const Call& call, const Map& map) {
  const Gather& g = map.gather;
  const int64_t strips = ceil_div(g.length, kStrip);
  parallel_for(call, ceil_div(g.channels, kChannelsPerTask) * strips * g.rows, [&](int64_t task) {
    const int64_t row = task % g.rows, start = task / g.rows % strips * kStrip;
    const int64_t first_channel = task / g.rows / strips * kChannelsPerTask;
    const int length = static_cast<int>(std::min<int64_t>(kStrip, g.length - start));
    int64_t sources[kStrip];
    uint32_t found[kStrip / kLanes<T>] = {};
    for (int k = 0; k < length; ++k) {
      sources[k] = map.source(row, start + k);
      found[k / kLanes<T>] |= uint32_t{sources[k] >= 0} << k % kLanes<T>;
    }
    for (int64_t c = first_channel; c < std::min(g.channels, first_channel + kChannelsPerTask);
         ++c) {
      const T* from = call.in<T>(kSource) + c * g.source_size;
      T* to = call.out<T>(0) + (c * g.rows + row) * g.length + start;
      for_each_vector<T>(0, length, [&](int64_t k, auto lanes) {
        store(to + k, gather_where(from, sources + k, found[k / kLanes<T>]), lanes);
      });
    }
  });
}

}  // namespace

void masked_im2col(const Call& call) {
  const Im2col map(call);
  check(map.positions);
  with_cpu_type(call.problem.data_type(), [&](auto type) { gather<decltype(type)>(call, map); });
}

void masked_col2im(const Call& call) {
  const Col2im map(call);
  check(map.positions);
  std::fill_n(map.owners, map.gather.length, -1);
  for (int32_t q = 0; q < map.positions.count; ++q) map.owners[map.positions.cell(q)] = q;
  with_cpu_type(call.problem.data_type(), [&](auto type) { gather<decltype(type)>(call, map); });
}

}  // namespace opgraft::OPGRAFT_ISA

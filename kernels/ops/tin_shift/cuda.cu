// A copy in the widest unit that divides a run. A run is a whole group of channels, so planes of
// 49 elements still move 16 bytes at a time.
#include "common/cuda/device.cuh"
#include "ops/tin_shift/op.h"

namespace opgraft::cuda {
namespace {

constexpr int kUnroll = 4;  // loads in flight for each thread

template <class Unit>
__global__ void __launch_bounds__(kThreads)
    shift_runs(const Unit* __restrict__ x, Integers shifts, Unit* __restrict__ y, int64_t total,
               Divider per_run, Divider groups, Divider frames) {
  const int64_t first = int64_t{blockIdx.x} * (kThreads * kUnroll) + threadIdx.x;
  const int64_t per_frame = per_run.divisor() * groups.divisor();
  int64_t source[kUnroll];
#pragma unroll
  for (int u = 0; u < kUnroll; ++u) {
    const int64_t i = min(first + u * kThreads, total - 1);
    const auto [frame, group] = groups(per_run(i).quotient);
    const auto [n, t] = frames(frame);
    const int64_t shift = shifts[n * groups.divisor() + group];
    source[u] = tin::inside(t, shift, frames.divisor()) ? i - shift * per_frame : -1;
  }
  Unit value[kUnroll] = {};
#pragma unroll
  for (int u = 0; u < kUnroll; ++u) {
    if (source[u] >= 0) value[u] = x[source[u]];
  }
#pragma unroll
  for (int u = 0; u < kUnroll; ++u) {
    if (first + u * kThreads < total) y[first + u * kThreads] = value[u];
  }
}

}  // namespace

void tin_shift(const Call& call) {
  const tin::Geometry g(call.problem);
  const int alignment =
      common_alignment({call.inputs[tin::kInput], call.outputs[0]}, {g.run_bytes});
  with_width<uint16_t>(alignment, [&](auto width) {
    using Unit = Bits<decltype(width)::value * sizeof(uint16_t)>;
    const int64_t per_run = g.run_bytes / sizeof(Unit), total = g.runs * per_run;
    launch(call, shift_runs<Unit>, ceil_div(total, kThreads * kUnroll), 0,
           call.in<Unit>(tin::kInput), Integers(call, tin::kShift), call.out<Unit>(0), total,
           Divider(per_run), Divider(g.groups), Divider(g.frames));
  });
}

}  // namespace opgraft::cuda

// Forward, a thread sums up to 16 bytes of one cell's row, so the threads of a cell read a feature
// row together. Backward, a few lanes share a point, and add to the gradients with atomics.
#include "common/cuda/device.cuh"
#include "op.h"

namespace opgraft::cuda {
namespace {

using namespace bev;

constexpr int kUnroll = 4;  // points in flight for each thread
constexpr int kLanesOfAPoint = 8;

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    pool(Reals<T> depth, const T* __restrict__ feat, Points p, Integers starts, Integers lengths,
         int64_t intervals, Divider packs, T* __restrict__ output) {
  const auto [interval, pack] = packs(global_thread());
  if (interval >= intervals) return;
  const int64_t start = starts[interval], length = lengths[interval];
  if (!below(start, p.count) || length < 1) return;
  const int64_t end = start + min(length, p.count - start), cell = p.cell[start];
  if (!below(cell, p.cells)) return;

  float sums[kWidth] = {};
  for (int64_t first = start; first < end; first += kUnroll) {
    int64_t at[kUnroll], row[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int64_t i = min(first + u, end - 1);
      at[u] = p.depth[i], row[u] = p.row[i];
    }
    float weights[kUnroll] = {};
    Pack<T, kWidth> values[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (first + u < end && below(at[u], p.depths) && below(row[u], p.rows)) {
        weights[u] = read(depth, at[u]);
        values[u] = load<kWidth>(feat + row[u] * p.channels + pack * kWidth);
      }
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
#pragma unroll
      for (int c = 0; c < kWidth; ++c) sums[c] += weights[u] * to_float(values[u][c]);
    }
  }
  store(output + cell * p.channels + pack * kWidth, from_floats<T>(sums));
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    spread(Reals<T> depth, const T* __restrict__ feat, const T* __restrict__ grad, Points p,
           float* grad_depth, float* grad_feat) {
  const int64_t thread = global_thread(), i = min(thread / kLanesOfAPoint, p.count - 1);
  const int lane = threadIdx.x % kLanesOfAPoint;
  const int64_t at = p.depth[i], row = p.row[i], cell = p.cell[i];
  const bool live = thread / kLanesOfAPoint < p.count && below(at, p.depths) &&
                    below(row, p.rows) && below(cell, p.cells);
  float product = 0;
  if (live) {
    const float weight = read(depth, at);
    for (int64_t first = lane * kWidth; first < p.channels; first += kLanesOfAPoint * kWidth) {
      const Pack<T, kWidth> own = load<kWidth>(feat + row * p.channels + first);
      const Pack<T, kWidth> g = load<kWidth>(grad + cell * p.channels + first);
      float shares[kWidth];
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        product += to_float(own[c]) * to_float(g[c]);
        shares[c] = weight * to_float(g[c]);
      }
      add_atomically(grad_feat + row * p.channels + first, shares);
    }
  }
#pragma unroll
  for (int step = kLanesOfAPoint / 2; step > 0; step /= 2)
    product += __shfl_xor_sync(kAllLanes, product, step);
  if (live && lane == 0) atomicAdd(grad_depth + at, product);
}

}  // namespace

void bev_pool(const Call& call) {
  const Points p(call, call.problem.out[0]);
  const int64_t intervals = call.problem.in[kStarts][0];
  fill_bytes(call, call.outputs[0], 0, call.problem.out[0].bytes());
  with_gpu_type(call.problem.data_type(), [&](auto type) {
    using T = decltype(type);
    const int64_t row_bytes = p.channels * sizeof(T);
    with_width<T>(common_alignment({call.inputs[kFeat], call.outputs[0]}, {row_bytes}),
                  [&](auto width) {
                    constexpr int kWidth = decltype(width)::value;
                    const int64_t packs = p.channels / kWidth;
                    launch(call, pool<T, kWidth>, ceil_div(intervals * packs, kThreads), 0,
                           Reals<T>(call, kDepth), call.in<T>(kFeat), p, Integers(call, kStarts),
                           Integers(call, kLengths), intervals, Divider(packs), call.out<T>(0));
                  });
  });
}

void bev_pool_backward(const Call& call) {
  const Points p(call, call.problem.in[kGrad]);
  for (int i : {0, 1}) fill_bytes(call, call.outputs[i], 0, call.problem.out[i].bytes());
  with_gpu_type(call.problem.data_type(), [&](auto type) {
    using T = decltype(type);
    const int alignment = common_alignment({call.inputs[kFeat], call.inputs[kGrad]});
    const bool by_four = p.channels % 4 == 0 && alignment >= int{4 * sizeof(T)} &&
                         common_alignment({call.outputs[1]}) == kVectorBytes;
    launch(call, by_four ? spread<T, 4> : spread<T, 1>,
           ceil_div(p.count * kLanesOfAPoint, kThreads), 0, Reals<T>(call, kDepth),
           call.in<T>(kFeat), call.in<T>(kGrad), p, call.out<float>(0), call.out<float>(1));
  });
}

}  // namespace opgraft::cuda

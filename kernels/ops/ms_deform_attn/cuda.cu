// Forward, a thread takes up to 16 bytes of an item's channels. Where items are too few to fill the
// chip, lanes of a warp also share out the levels.
#include "common/cuda/bilinear.cuh"
#include "ops/ms_deform_attn/op.h"

namespace opgraft::cuda {
namespace {

using namespace attention;

template <class T>
struct Job {
  explicit Job(const Call& call)
      : g(call.problem),
        levels(call),
        value(call.in<T>(kValue)),
        locations(call, kLocations),
        weights(call, kWeights),
        heads(g.heads),
        queries(g.queries) {}

  OPGRAFT_DEVICE int64_t head_start(int64_t item) const {
    const auto [row, head] = heads(item);
    return g.head_start(queries(row).quotient, head);
  }

  OPGRAFT_DEVICE Sample<float> sample(const Level& level, int64_t index) const {
    return level.sample(read(locations, 2 * index), read(locations, 2 * index + 1));
  }

  Geometry g;
  Levels levels;
  const T* value;
  Reals<T> locations, weights;
  Divider heads, queries;
};

// A unit is kWidth channels of one item. Each warp takes `units` of them, a power of two.
template <class T, int kWidth, bool kListed>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    attend(Job<T> job, Divider per_item, int units, T* __restrict__ out) {
  const Geometry& g = job.g;
  const int lane = threadIdx.x % kWarpSize;
  const int64_t unit = global_thread() / kWarpSize * units + (lane & (units - 1));
  const auto [item, part] = per_item(unit);
  const T* head = job.value + job.head_start(item) + part * kWidth;
  const bool live = item < g.items();

  float sum[kWidth] = {};
  for (int l = lane / units; live && l < g.levels; l += kWarpSize / units) {
    const Level level = job.levels[l];
    const T* image = head + level.start * g.stride();
    const Span span = g.samples_of<kListed>(l);
    const int64_t first = item * g.samples + span.first;
#pragma unroll 2
    for (int p = 0; p < span.count; ++p) {
      const Sample<float> sample = job.sample(level, first + p);
      const float scale = read(job.weights, first + p);
      Pack<T, kWidth> at[kCorners];
#pragma unroll
      for (int k = 0; k < kCorners; ++k) {
        if (sample.inside(k)) at[k] = load<kWidth>(image + sample.pixel(k) * g.stride());
      }
#pragma unroll
      for (int k = 0; k < kCorners; ++k) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sum[i] += scale * sample.weight(k) * to_float(at[k][i]);
      }
    }
  }
  for (int step = units; step < kWarpSize; step *= 2) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sum[i] += __shfl_xor_sync(kAllLanes, sum[i], step);
  }
  if (live && lane < units) store(out + unit * kWidth, from_floats<T>(sum));
}

template <class T>
void forward(const Call& call) {
  constexpr int kBlocksToFill = 4;  // on each multiprocessor
  const Job<T> job(call);
  const int64_t row_bytes = job.g.channels * sizeof(T);
  with_width<T>(common_alignment({job.value, call.outputs[0]}, {row_bytes}), [&](auto width) {
    const int64_t per_item = job.g.channels / width, total = job.g.items() * per_item;
    const int64_t enough = multiprocessor_count() * kBlocksToFill;
    int units = kWarpSize;
    while (units > 1 && kWarpSize / units < job.g.levels && total < enough * kWarps * units)
      units /= 2;
    constexpr int kWidth = decltype(width)::value;
    launch(call, job.g.listed ? attend<T, kWidth, true> : attend<T, kWidth, false>,
           ceil_div(total, kWarps * units), 0, job, Divider(per_item), units, call.out<T>(0));
  });
}

// A team takes one level of one item. All teams of a warp have to reach its shuffles equally often,
// so where the levels' points are listed, a team takes one sample.
template <class T, int kWidth, bool kListed>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    attend_backward(Job<T> job, Teams teams, Divider per_item, const T* grad, float* grad_value,
                    float* grad_locations, float* grad_weights) {
  const Geometry& g = job.g;
  const auto [item, part] = per_item(teams.item());
  const Level level = job.levels[kListed ? g.level_of(int(part)) : int(part)];
  const int64_t image = job.head_start(item) + level.start * g.stride();
  const int points = kListed ? 1 : g.points;
  for (int p = 0; p < points; ++p) {
    const int64_t index = teams.item() * points + p;
    const float scale = read(job.weights, index);
    const Slopes<float> sum = backpropagate<kWidth, T>(
        teams, job.sample(level, index), scale, job.value + image, grad_value + image, g.stride(),
        grad + item * g.channels, g.channels, nullptr);
    if (teams.lane() > 0 || teams.spare()) continue;
    grad_weights[index] = sum.value;
    grad_locations[2 * index] = scale * level.w * sum.x;
    grad_locations[2 * index + 1] = scale * level.h * sum.y;
  }
}

template <class T>
void backward(const Call& call) {
  const Job<T> job(call);
  const T* grad = call.in<T>(kGradOutput);
  float* grad_value = call.out<float>(kGradValue);
  fill_bytes(call, grad_value, 0, call.problem.out[kGradValue].bytes());
  with_atomic_width<T>({job.value, grad}, grad_value, job.g.channels, [&](auto width) {
    const int per_item = job.g.listed ? job.g.samples : job.g.levels;
    const Teams teams(job.g.items() * per_item, job.g.channels, width);
    constexpr int kWidth = decltype(width)::value;
    launch(call,
           job.g.listed ? attend_backward<T, kWidth, true> : attend_backward<T, kWidth, false>,
           teams.blocks(), 0, job, teams, Divider(per_item), grad, grad_value,
           call.out<float>(kGradLocations), call.out<float>(kGradWeights));
  });
}

}  // namespace

void ms_deform_attn(const Call& call) {
  with_gpu_type(call.problem.data_type(), [&](auto type) { forward<decltype(type)>(call); });
}

void ms_deform_attn_backward(const Call& call) {
  with_gpu_type(call.problem.data_type(), [&](auto type) { backward<decltype(type)>(call); });
}

}  // namespace opgraft::cuda

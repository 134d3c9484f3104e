// Weighted sums of pixels. A block takes up to 64 pixels of an output and 128 bytes of their
// channels. Eight lanes share a pixel, so that they read a whole cache line of each one they sum.
#pragma once

#include "common/clamped_sample.h"
#include "common/cuda/bilinear.cuh"
#include "common/cuda/transpose.cuh"
#include "common/planes.h"

namespace opgraft::cuda {

constexpr int kLanesPerPixel = 8, kPixelsPerBlock = 64;

// The input itself, or a copy in the workspace.
template <class T>
const T* with_channels_last(const Call& call, int input, Workspace& space) {
  const FeatureMap map(call.problem, input);
  if (!map.needs_copy()) return call.in<T>(input);
  T* copy = space.take<T>(call.problem.in[input].count());
  transpose_matrices(call, call.in<T>(input), map.images, map.channels, map.pixels(), copy);
  return copy;
}

// Calls fn with the elements in 16 bytes if every access of a run of `channels` allows it, or
// with 1.
template <class T, class Fn>
void with_vector_width(int alignment, int64_t channels, Fn fn) {
  if (alignment == kVectorBytes && channels % kPerVector<T> == 0) {
    fn(std::integral_constant<int, kPerVector<T>>{});
  } else {
    fn(std::integral_constant<int, 1>{});
  }
}

// What a block writes.
struct Tile {
  int64_t image, group, first_channel, last_channel;
  int first_pixel;
};

// No tile has channels of two groups.
struct Tiling {
  template <class T>
  Tiling(const Planes<T>& out, int64_t images, int64_t groups, int width)
      : group_size(out.channels / groups),
        run(kLanesPerPixel * width),
        runs(ceil_div(group_size, run)),
        strips(ceil_div(out.pixels, kPixelsPerBlock)),
        groups(groups),
        blocks(images * groups * strips.divisor() * runs.divisor()) {}

  OPGRAFT_DEVICE Tile tile() const {
    const auto [rest, run_index] = runs(blockIdx.x);
    const auto [item, strip] = strips(rest);
    const auto [image, group] = groups(item);
    return {image, group, group * group_size + run_index * run, (group + 1) * group_size,
            static_cast<int>(strip) * kPixelsPerBlock};
  }

  int64_t group_size;
  int run;
  Divider runs, strips, groups;
  int64_t blocks;
};

// A block's results by channel. The padding spreads a pixel's lanes over the banks.
template <int kWidth>
struct Staged {  // not an alias of the array, on which nvcc 12.0 crashes
  float values[kLanesPerPixel * kWidth][kPixelsPerBlock + 1];
};

// compute(pixel, channel, results) adds kWidth channels of a pixel to `results`, which start as 0.
template <int kWidth, class T, class Compute>
OPGRAFT_DEVICE void write_tile(const Planes<T>& out, const Tile& tile, Compute compute) {
  auto& staged = shared<Staged<kWidth>>().values;
  const int pixels = min(kPixelsPerBlock, out.pixels - tile.first_pixel);
  const int channels = static_cast<int>(
      min(int64_t{kLanesPerPixel * kWidth}, tile.last_channel - tile.first_channel));
  const int mine = threadIdx.x % kLanesPerPixel * kWidth;
  for (int p = threadIdx.x / kLanesPerPixel; p < pixels && mine < channels;
       p += kThreads / kLanesPerPixel) {
    float results[kWidth] = {};
    compute(tile.first_pixel + p, tile.first_channel + mine, results);
    if (out.channels_last) {
      store(out.at(tile.image, tile.first_channel + mine, tile.first_pixel + p),
            from_floats<T>(results));
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) staged[mine + i][p] = results[i];
    }
  }
  if (out.channels_last) return;
  __syncthreads();
  const int p = threadIdx.x % kPixelsPerBlock;
  T* to = out.at(tile.image, tile.first_channel, tile.first_pixel + p);
  for (int c = threadIdx.x / kPixelsPerBlock; p < pixels && c < channels;
       c += kThreads / kPixelsPerBlock) {
    to[int64_t{c} * out.pixels] = from_float<T>(staged[c][p]);
  }
}

template <class T, int kWidth>
OPGRAFT_DEVICE void add_scaled(const Pack<T, kWidth>& pack, float weight, float (&sums)[kWidth]) {
#pragma unroll
  for (int i = 0; i < kWidth; ++i) sums[i] += weight * to_float(pack[i]);
}

template <class T, int kWidth>
OPGRAFT_DEVICE void add_sample(const Pixels<const T>& image, Point<float> point,
                               float (&sums)[kWidth]) {
  const ClampedSample<float> sample(point, image.height, image.width);
  Pack<T, kWidth> at[kCorners] = {};  // a sample that is outside adds zeros, and takes no branch
#pragma unroll
  for (int k = 0; k < kCorners; ++k) {
    const T* pixel = image.at(sample.pixel(k));
    if (sample.inside()) at[k] = load<kWidth>(pixel);
  }
#pragma unroll
  for (int k = 0; k < kCorners; ++k) add_scaled(at[k], sample.weight(k), sums);
}

template <class T, int kWidth>
OPGRAFT_DEVICE void spread_to(float* to, float weight, const Pack<T, kWidth>& grad) {
  float share[kWidth] = {};
  add_scaled(grad, weight, share);
  add_atomically(to, share);
}

// The transpose of `add_sample`, times `scale`.
template <class T, int kWidth>
OPGRAFT_DEVICE void spread_sample(const Pixels<float>& image, Point<float> point, float scale,
                                  const Pack<T, kWidth>& grad) {
  const ClampedSample<float> sample(point, image.height, image.width);
  if (!sample.inside()) return;
#pragma unroll
  for (int k = 0; k < kCorners; ++k)
    spread_to(image.at(sample.pixel(k)), scale * sample.weight(k), grad);
}

// This lane's share of the product of two runs of channels.
template <int kWidth, class T>
OPGRAFT_DEVICE float dot_share(const LaneGroups& lanes, const T* a, const T* b, int64_t channels) {
  float sum = 0;
  for (int64_t c = lanes.lane() * kWidth; c < channels; c += lanes.size() * kWidth) {
    const Pack<T, kWidth> x = load<kWidth>(a + c), y = load<kWidth>(b + c);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sum += to_float(x[i]) * to_float(y[i]);
  }
  return sum;
}

// Every lane of the warp has to call it.
OPGRAFT_DEVICE float sum_over_lanes(const LaneGroups& lanes, float x) {
  for (int step = lanes.size() / 2; step > 0; step /= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

}  // namespace opgraft::cuda

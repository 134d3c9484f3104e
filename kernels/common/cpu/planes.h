// Weighted sums of pixels, a run of channels at a time. `taps(fn)` calls fn(pixel, weight).
#pragma once

#include <utility>

#include "common/cpu/shuffle.h"
#include "common/planes.h"

namespace opgraft::OPGRAFT_ISA {

// The most channels in a run. A task of a gradient takes fewer, so that there are enough tasks.
constexpr int kRun = 256, kGradientRun = 64;

// The input itself, or a copy in the workspace.
template <class T>
const T* with_channels_last(const Call& call, int input, Workspace& space) {
  const FeatureMap map(call.problem, input);
  if (!map.needs_copy()) return call.in<T>(input);
  T* copy = space.take<T>(call.problem.in[input].count());
  transpose_matrices(call, call.in<T>(input), map.images, map.channels, map.pixels(), copy);
  return copy;
}

template <class Real>
struct Tap {
  int index;
  Real weight;
};

// Sets `sums` to the taps' sum, or adds that to them.
template <class T>
OPGRAFT_INLINE void add_taps(const Pixels<const T>& image, int channels, const Tap<Wide<T>>* taps,
                             int count, bool fresh, Wide<T>* sums) {
  const auto run = [&](int64_t c, auto vectors, auto lanes) {
    constexpr int kVectors = decltype(vectors)::value;
    Vec<T> sum[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) sum[v] = fresh ? Vec<T>{} : load(sums + c + v * kLanes<T>);
    for (int t = 0; t < count; ++t) {
      const T* from = image.at(taps[t].index) + c;
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v)
        sum[v] += taps[t].weight * load(from + v * kLanes<T>, lanes);
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) store(sums + c + v * kLanes<T>, sum[v]);
  };
  constexpr int kAtOnce = 8;
  int c = 0;
  for (; c + kAtOnce * kLanes<T> <= channels; c += kAtOnce * kLanes<T>)
    run(c, std::integral_constant<int, kAtOnce>{}, Whole{});
  for_each_vector<T>(c, channels, [&](int64_t rest, auto lanes) {
    run(rest, std::integral_constant<int, 1>{}, lanes);
  });
}

// `sums` has room for whole vectors.
template <class T, class Taps>
OPGRAFT_INLINE void sum_taps(const Pixels<const T>& image, int channels, Wide<T>* sums, Taps taps) {
  constexpr int kBatch = 64;
  Tap<Wide<T>> batch[kBatch];
  int count = 0;
  bool fresh = true;
  taps([&](int pixel, Wide<T> weight) {
    batch[count++] = {pixel, weight};
    if (count < kBatch) return;
    add_taps(image, channels, batch, std::exchange(count, 0), std::exchange(fresh, false), sums);
  });
  add_taps(image, channels, batch, count, fresh, sums);
}

// The transpose of `sum_taps`.
template <class T, class Taps>
OPGRAFT_INLINE void spread_taps(const Pixels<Wide<T>>& image, int channels, const T* grad,
                                Taps taps) {
  taps([&](int pixel, Wide<T> weight) {
    Wide<T>* to = image.at(pixel);
    for_each_vector<T>(0, channels, [&](int64_t c, auto lanes) {
      store(to + c, load(to + c, lanes) + weight * load(grad + c, lanes), lanes);
    });
  });
}

struct Range {
  int64_t first, last;
};

// Writes part of one image. compute(pixel, channel, count, results) gives a run of one pixel. With
// channels second, a vector's worth of pixels are computed, and then turned round in registers.
template <class T, class Compute>
OPGRAFT_INLINE void write_pixels(const Planes<T>& out, int64_t image, Range channels, Range pixels,
                                 Compute compute) {
  alignas(kVectorBytes) Wide<T> results[kLanes<T>][kRun] = {};
  for (int64_t first = channels.first; first < channels.last; first += kRun) {
    const int count = static_cast<int>(std::min<int64_t>(kRun, channels.last - first));
    for_each_vector<T>(pixels.first, pixels.last, [&](int64_t start, auto lanes) {
      for (int64_t pixel = start; pixel < std::min(pixels.last, start + kLanes<T>); ++pixel) {
        Wide<T>* result = results[pixel - start];
        compute(static_cast<int>(pixel), first, count, result);
        if (!out.channels_last) continue;
        T* to = out.at(image, first, pixel);
        for_each_vector<T>(0, count,
                           [&](int64_t c, auto some) { store(to + c, load(result + c), some); });
      }
      if (out.channels_last) return;
      T* to = out.at(image, first, start);
      for (int c = 0; c < count; c += kLanes<T>) {
        Vec<T> square[kLanes<T>];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes<T>; ++i) square[i] = load(&results[i][c]);
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes<T>; ++i) {
          if (c + i < count) store(to + int64_t{c + i} * out.pixels, square[i], lanes);
        }
      }
    });
  }
}

// Calls fn(item, pixels) on strips that cover each item's pixels.
template <class Fn>
void parallel_strips(const Call& call, int64_t items, int64_t pixels, Fn fn) {
  constexpr int kStrip = 256;
  const int64_t strips = ceil_div(pixels, kStrip);
  parallel_for(call, items * strips, [&](int64_t task) {
    const int64_t first = task % strips * kStrip;
    fn(task / strips, Range{first, std::min(pixels, first + kStrip)});
  });
}

// Calls fn(image, channel, count) on runs that cover each image's channels. Tasks that add to a
// gradient then never meet, and their order does not matter.
template <class Fn>
void parallel_runs(const Call& call, int64_t images, int64_t channels, Fn fn) {
  const int64_t runs = ceil_div(channels, kGradientRun);
  parallel_for(call, images * runs, [&](int64_t task) {
    const int64_t first = task % runs * kGradientRun;
    fn(task / runs, first, static_cast<int>(std::min<int64_t>(kGradientRun, channels - first)));
  });
}

template <class T>
OPGRAFT_INLINE Wide<T> dot(const T* a, const T* b, int64_t count) {
  Vec<T> sum = {};
  for_each_vector<T>(
      0, count, [&](int64_t c, auto lanes) { sum += load(a + c, lanes) * load(b + c, lanes); });
  return sum_lanes(sum);
}

}  // namespace opgraft::OPGRAFT_ISA

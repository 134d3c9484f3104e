// Elementwise work with coefficients for each channel, on CUDA. Both kernels walk the flat tensor
// in 16-byte vectors, whatever the size of a plane.
//
// A `Map` gives:
//   const T* in[], T* out[]       after the first of each, null stands for zeros or for unwanted
//   kUnroll                       vectors in flight for each thread
//   Coefficients coefficients(c)  a few floats
//   void apply(x, k, y)           from x[input][i] and k[i] to y[output][i], for one vector
#pragma once

#include <numeric>

#include "common/cuda/device.cuh"
#include "ops/batch_norm/op.h"

namespace opgraft::cuda::channel_map {

// The vectors that one thread has in flight: those of every `step` elements that are among the
// `length` from `first`.
template <class T, int kWidth, class Map, class Int>
class Batch {
 public:
  OPGRAFT_DEVICE Batch(const Map& map, int64_t first, Int step, Int length)
      : first_(first), step_(step), length_(length) {
#pragma unroll
    for (int u = 0; u < Map::kUnroll; ++u) {
#pragma unroll
      for (int j = 0; j < kInputs; ++j) {
        if (u * step < length && (j == 0 || map.in[j]))
          loaded_[u][j] = load<kWidth>(map.in[j] + first + u * step);
      }
    }
  }

  // fill(u, k) gives the coefficients of each element of vector u.
  template <class Fill>
  OPGRAFT_DEVICE void finish(const Map& map, Fill fill) const {
#pragma unroll
    for (int u = 0; u < Map::kUnroll; ++u) {
      if (u * step_ >= length_) break;
      typename Map::Coefficients k[kWidth];
      fill(u, k);
      float x[kInputs][kWidth], y[kOutputs][kWidth];
#pragma unroll
      for (int i = 0; i < kInputs * kWidth; ++i)
        x[i / kWidth][i % kWidth] = to_float(loaded_[u][i / kWidth][i % kWidth]);
      map.apply(x, k, y);
#pragma unroll
      for (int j = 0; j < kOutputs; ++j) {
        if (j == 0 || map.out[j]) store(map.out[j] + first_ + u * step_, from_floats<T>(y[j]));
      }
    }
  }

 private:
  static constexpr int kInputs = std::extent_v<decltype(Map::in)>,
                       kOutputs = std::extent_v<decltype(Map::out)>;
  int64_t first_;
  Int step_, length_;
  Pack<T, kWidth> loaded_[Map::kUnroll][kInputs];
};

template <int kWidth, class Map>
constexpr int kTile = kThreads * Map::kUnroll * kWidth;

// For planes of at least one vector, so that a vector meets at most two. While its loads are in
// flight, a block tabulates the coefficients of the planes that its tile meets. Planes are a
// multiple of kRun long, so that a vector changes its plane only between such runs.
template <class T, int kWidth, class Map, int kRun>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    map_planes(Map map, int64_t begin, int64_t end, TiledRows planes, Divider channels) {
  using Coefficients = typename Map::Coefficients;
  const int64_t tile = begin + int64_t{blockIdx.x} * kTile<kWidth, Map>;
  const int own = threadIdx.x * kWidth;
  const int length = static_cast<int>(min(end - tile, int64_t{kTile<kWidth, Map>}));
  const Batch<T, kWidth, Map, int> batch(map, tile + own, kThreads * kWidth, length - own);

  const TiledRows::Tile rows = planes.tile(tile);
  const int last = planes.place(rows, kTile<kWidth, Map> - 1).row;
  Coefficients* table = &shared<Coefficients>();
#pragma unroll 1
  for (int i = threadIdx.x; i <= last; i += kThreads)
    table[i] = map.coefficients(channels(rows.first_row + i).remainder);
  __syncthreads();

  batch.finish(map, [&](int u, Coefficients(&k)[kWidth]) {
    const auto [row, left] = planes.place(rows, u * kThreads * kWidth + own);
    const Coefficients here = table[row], next = table[row + (left < kWidth)];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) k[i] = i < kRun || i / kRun * kRun < left ? here : next;
  });
}

// For shorter planes, as in channels-last data, and for odd ones in a large batch. `step` is a
// multiple of channels * inner, so each element of a thread's vector keeps its channel, and its
// coefficients stay in registers.
template <class T, int kWidth, class Map>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    map_interleaved(Map map, int64_t step, int64_t end, Divider inner, Divider channels) {
  using Coefficients = typename Map::Coefficients;
  int64_t first = global_thread() * kWidth;
  if (first >= min(step, end)) return;
  Coefficients own[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i)
    own[i] = map.coefficients(channels(inner(first + i).quotient).remainder);
#pragma unroll 1
  for (; first < end; first += Map::kUnroll * step) {
    const Batch<T, kWidth, Map, int64_t> batch(map, first, step, end - first);
    batch.finish(map, [&](int, Coefficients(&k)[kWidth]) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) k[i] = own[i];
    });
  }
}

template <class T, int kWidth, int kRun, class Map>
void launch_planes(const Call& call, const norm::Geometry& g, const Map& map, int64_t begin,
                   int64_t end) {
  const TiledRows planes(g.inner, kTile<kWidth, Map>);
  launch(call, map_planes<T, kWidth, Map, kRun>, ceil_div(end - begin, kTile<kWidth, Map>),
         planes.most_rows(kTile<kWidth, Map>) * sizeof(typename Map::Coefficients), map, begin, end,
         planes, Divider(g.channels));
}

template <class T, int kWidth, class Map>
void launch_interleaved(const Call& call, const norm::Geometry& g, const Map& map, int64_t end) {
  // A thread takes enough vectors to pay for its coefficients, unless that leaves the chip idle.
  constexpr int64_t kVectorsPerThread = 32, kThreadsPerMultiprocessor = 1024;
  const int64_t vectors = end / kWidth, busy = multiprocessor_count() * kThreadsPerMultiprocessor;
  const int64_t threads = std::max(ceil_div(vectors, kVectorsPerThread),
                                   std::min(ceil_div(vectors, Map::kUnroll), busy));
  const int64_t period = std::lcm<int64_t>(g.channels * g.inner, kWidth);
  const int64_t step = ceil_div(threads * kWidth, period) * period;
  launch(call, map_interleaved<T, kWidth, Map>, ceil_div(std::min(step, end) / kWidth, kThreads), 0,
         map, step, end, Divider(g.inner), Divider(g.channels));
}

template <class T, class Map>
void run(const Call& call, const Map& map) {
  constexpr int kWidth = kPerVector<T>, kLargeBatch = 32;
  const norm::Geometry g(call.problem);
  const int64_t in_vectors =
      vector_aligned(map.in) && vector_aligned(map.out) ? g.total() / kWidth * kWidth : 0;
  if (g.inner % kWidth == 0) {
    launch_planes<T, kWidth, kWidth>(call, g, map, 0, in_vectors);
  } else if (g.inner > kWidth && g.inner % (kWidth / 2) == 0) {
    launch_planes<T, kWidth, kWidth / 2>(call, g, map, 0, in_vectors);
  } else if (g.inner > kWidth && g.outer < kLargeBatch) {
    launch_planes<T, kWidth, 1>(call, g, map, 0, in_vectors);
  } else {
    launch_interleaved<T, kWidth>(call, g, map, in_vectors);
  }
  launch_planes<T, 1, 1>(call, g, map, in_vectors, g.total());
}

}  // namespace opgraft::cuda::channel_map

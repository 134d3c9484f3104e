// A sum over each channel on CUDA, with no atomics. Blocks leave partial results, and a second
// kernel merges them in a fixed order, unless each channel has one block.
//
// A `Reducer` gives:
//   const T* in[]               after the first, null stands for zeros
//   kUnroll                     vectors in flight for each thread
//   State                       plain floats, with merge()
//   Running start(c, at)        for channel c, given the place of its first element
//   void add(running, x, valid) takes x[input] of one element
//   void write(c, state)        stores the channel's result
// and Running has fold(count), called after each batch of elements, and `state`.
#pragma once

#include "common/cuda/device.cuh"
#include "ops/batch_norm_training/op.h"

namespace opgraft::cuda::channel_reduce {

using namespace training;

template <class T, int kWidth, class Reducer>
struct Loaded {
  static constexpr int kInputs = std::extent_v<decltype(Reducer::in)>;

  OPGRAFT_DEVICE void fetch(const Reducer& reducer, int64_t at, bool wanted) {
#pragma unroll
    for (int j = 0; j < kInputs; ++j) {
      if (wanted && (j == 0 || reducer.in[j])) packs[j] = load<kWidth>(reducer.in[j] + at);
    }
  }

  OPGRAFT_DEVICE void add_to(const Reducer& reducer, typename Reducer::Running& running, int i,
                             bool valid) const {
    float x[kInputs];
#pragma unroll
    for (int j = 0; j < kInputs; ++j) x[j] = to_float(packs[j][i]);
    reducer.add(running, x, valid);
  }

  Pack<T, kWidth> packs[kInputs];
};

// Merges over each `threads` threads, a power of two up to a warp, or the whole block. The first of
// them gets the result.
template <class State>
OPGRAFT_DEVICE State merge_threads(State state, int threads) {
  const auto over_lanes = [&](int lanes) {
    for (int step = lanes / 2; step > 0; step /= 2) {
      float words[sizeof state / sizeof(float)];
      memcpy(words, &state, sizeof state);
#pragma unroll
      for (float& word : words) word = __shfl_xor_sync(kAllLanes, word, step);
      State other;
      memcpy(static_cast<void*>(&other), words, sizeof other);
      state.merge(other);
    }
  };
  over_lanes(min(threads, kWarpSize));
  if (threads <= kWarpSize) return state;
  auto& warps = shared<State[kWarps]>();
  if (threadIdx.x % kWarpSize == 0) warps[threadIdx.x / kWarpSize] = state;
  __syncthreads();
  state = warps[threadIdx.x % kWarps];
  over_lanes(kWarps);
  return state;
}

// A block takes a share of one channel. Each plane is covered by `slots` aligned vectors, and
// elements of other planes are masked, so that planes of 49 are still read 16 bytes at a time.
template <class T, int kWidth, class Reducer>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    reduce_planes(Reducer reducer, Geometry g, Divider slots, int64_t share,
                  typename Reducer::State* partials) {
  const int64_t c = blockIdx.x % static_cast<unsigned>(g.channels),
                part = blockIdx.x / static_cast<unsigned>(g.channels);
  const int64_t end = min((part + 1) * share, g.outer * slots.divisor());
  struct Span {
    int64_t at;
    int first, last;  // the vector's elements that are in the plane
  };
  const auto span_of = [&](int64_t item) {
    const auto [n, slot] = slots(item);
    const int64_t plane = (n * g.channels + c) * g.inner,
                  at = (plane & -int64_t{kWidth}) + slot * kWidth;
    const int first = slot == 0 ? static_cast<int>(plane & (kWidth - 1)) : 0;
    return Span{at, first,
                item < end ? static_cast<int>(min(plane + g.inner - at, int64_t{kWidth})) : 0};
  };

  int64_t item = part * share + threadIdx.x;
  const Span own = span_of(min(item, end - 1));
  auto running = reducer.start(c, own.first < own.last ? own.at + own.first : c * g.inner);
#pragma unroll 1
  for (; item < end; item += Reducer::kUnroll * kThreads) {
    Span spans[Reducer::kUnroll];
    Loaded<T, kWidth, Reducer> loaded[Reducer::kUnroll];
    int count = 0;
#pragma unroll
    for (int u = 0; u < Reducer::kUnroll; ++u) {
      spans[u] = span_of(item + u * kThreads);
      loaded[u].fetch(reducer, spans[u].at, spans[u].first < spans[u].last);
      count += max(spans[u].last - spans[u].first, 0);
    }
    if (count == Reducer::kUnroll * kWidth) {
#pragma unroll
      for (int i = 0; i < Reducer::kUnroll * kWidth; ++i)
        loaded[i / kWidth].add_to(reducer, running, i % kWidth, true);
    } else {
#pragma unroll
      for (int i = 0; i < Reducer::kUnroll * kWidth; ++i) {
        const Span& span = spans[i / kWidth];
        loaded[i / kWidth].add_to(reducer, running, i % kWidth,
                                  i % kWidth >= span.first && i % kWidth < span.last);
      }
    }
    running.fold(count);
  }
  const auto state = merge_threads(running.state, kThreads);
  if (threadIdx.x > 0) return;
  if (gridDim.x == g.channels) return reducer.write(c, state);
  partials[blockIdx.x] = state;
}

// A block takes `across` vectors of columns, and kThreads / across rows at a time.
template <class T, int kWidth, class Reducer>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    reduce_columns(Reducer reducer, int64_t total, Split split, int across, Divider strips,
                   Divider inner, Divider channels, typename Reducer::State* partials) {
  using State = typename Reducer::State;
  const auto [part, strip] = strips(blockIdx.x);
  const int down = kThreads / across, row = threadIdx.x / across;
  const int64_t column = (strip * across + threadIdx.x % across) * kWidth,
                step = split.splits * down * split.period;
  int64_t at =
      row < down && column < split.period ? (part * down + row) * split.period + column : total;

  typename Reducer::Running running[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    running[i] =
        reducer.start(channels(inner(column + i).quotient).remainder, at < total ? at + i : 0);
  }
#pragma unroll 1
  for (; at < total; at += Reducer::kUnroll * step) {
    Loaded<T, kWidth, Reducer> loaded[Reducer::kUnroll];
    int count = 0;
#pragma unroll
    for (int u = 0; u < Reducer::kUnroll; ++u)
      loaded[u].fetch(reducer, at + u * step, at + u * step < total);
#pragma unroll
    for (int u = 0; u < Reducer::kUnroll; ++u) {
      if (at + u * step >= total) break;
      ++count;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) loaded[u].add_to(reducer, running[i], i, true);
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) running[i].fold(count);
  }

  auto& states = shared<State[kWidth][kThreads]>();
#pragma unroll
  for (int i = 0; i < kWidth; ++i) states[i][threadIdx.x] = running[i].state;
  __syncthreads();
  const int vector = threadIdx.x / kWidth;
  const int64_t merged = strip * across * kWidth + threadIdx.x;
  if (vector >= across || merged >= split.period) return;
  State state;
  for (int r = 0; r < down; ++r) state.merge(states[threadIdx.x % kWidth][r * across + vector]);
  partials[part * split.period + merged] = state;
}

template <class Reducer>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    merge_partials(Reducer reducer, int64_t channels, PartialsOf of, int threads,
                   const typename Reducer::State* __restrict__ partials) {
  const int64_t c = int64_t{blockIdx.x} * (kThreads / threads) + threadIdx.x / threads;
  typename Reducer::State state;
#pragma unroll 4
  for (int64_t i = threadIdx.x % threads; c < channels && i < of.count; i += threads)
    state.merge(partials[of.at(c, i)]);
  state = merge_threads(state, threads);
  if (c < channels && threadIdx.x % threads == 0) reducer.write(c, state);
}

template <class T, int kWidth, class Reducer>
void run_at_width(const Call& call, const Geometry& g, const Reducer& reducer) {
  using State = typename Reducer::State;
  static_assert(kCudaStrip * kWidth <= kThreads, "a thread merges one column");
  const Split split = cuda_split(g, kWidth);
  State* partials = Workspace(call.workspace).take<State>(split.partials());
  if (split.splits > 0 && split.by_columns) {
    const int64_t vectors = split.period / kWidth, strips = ceil_div(vectors, kCudaStrip);
    launch(call, reduce_columns<T, kWidth, Reducer>, strips * split.splits,
           sizeof(State[kWidth][kThreads]), reducer, g.total(), split,
           static_cast<int>(ceil_div(vectors, strips)), Divider(strips), Divider(g.inner),
           Divider(g.channels), partials);
  } else if (split.splits > 0) {
    const int64_t slots = ceil_div(g.inner + kWidth - std::gcd<int64_t>(g.inner, kWidth), kWidth);
    launch(call, reduce_planes<T, kWidth, Reducer>, split.partials(), sizeof(State[kWarps]),
           reducer, g, Divider(slots), ceil_div(g.outer * slots, split.splits), partials);
    if (split.splits == 1) return;
  }

  // Enough threads for each channel that none merges more than a few results in a row.
  constexpr int kInARow = 4;
  const PartialsOf of(g, split);
  int threads = 1;
  while (threads <= kWarpSize && threads * kInARow < of.count) threads *= 2;
  if (threads > kWarpSize) threads = kThreads;
  launch(call, merge_partials<Reducer>, ceil_div(g.channels, kThreads / threads),
         sizeof(State[kWarps]), reducer, g.channels, of, threads, partials);
}

template <class T, class Reducer>
void run(const Call& call, const Reducer& reducer) {
  const Geometry g(call.problem);
  if (vector_aligned(reducer.in) && g.total() % kPerVector<T> == 0) {
    run_at_width<T, kPerVector<T>>(call, g, reducer);
  } else {
    run_at_width<T, 1>(call, g, reducer);
  }
}

}  // namespace opgraft::cuda::channel_reduce

// Both kernels walk the flat tensor in 16-byte vectors, whatever the size of a plane.
#include <numeric>

#include "common/cuda/device.cuh"
#include "ops/batch_norm/op.h"

namespace opgraft::cuda {
namespace {

using namespace norm;

constexpr int kUnroll = 4;  // vectors in flight for each thread

struct alignas(16) Coefficients {
  float mean, scale, bias;
};

template <class T>
OPGRAFT_DEVICE Coefficients coefficients(const Parameters<T>& p, int64_t c) {
  return {read(p.mean, c), read(p.weight, c) * rsqrtf(read(p.var, c) + p.eps), read(p.bias, c)};
}

// The vectors that one thread has in flight: kUnroll of them, `step` elements apart.
template <class T, int kWidth>
class Batch {
 public:
  OPGRAFT_DEVICE Batch(const T* x, const T* residual, int64_t first, int64_t step, int64_t end)
      : first_(first), step_(step), end_(end) {
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (first + u * step >= end) break;
      x_[u] = load<kWidth>(x + first + u * step);
      if (residual) residual_[u] = load<kWidth>(residual + first + u * step);
    }
  }

  // fill(u, k) gives the coefficients of each element of vector u.
  template <class Fill>
  OPGRAFT_DEVICE void finish(const Parameters<T>& p, T* y, Fill fill) const {
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (first_ + u * step_ >= end_) break;
      Coefficients k[kWidth];
      fill(u, k);
      float value[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        value[i] = (to_float(x_[u][i]) - k[i].mean) * k[i].scale + k[i].bias;
        if (p.residual) value[i] += to_float(residual_[u][i]);
      }
      activate(value, p.activation);
      store(y + first_ + u * step_, from_floats<T>(value));
    }
  }

 private:
  int64_t first_, step_, end_;
  Pack<T, kWidth> x_[kUnroll], residual_[kUnroll];
};

template <int kWidth>
constexpr int kTile = kThreads * kUnroll * kWidth;

// For planes of at least one vector, so that a vector meets at most two. While its loads are in
// flight, a block tabulates the coefficients of the planes that its tile meets.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    normalise_planes(const T* __restrict__ x, Parameters<T> p, T* __restrict__ y, int64_t begin,
                     int64_t end, TiledRows planes, Divider channels) {
  const int64_t tile = begin + int64_t{blockIdx.x} * kTile<kWidth>;
  const Batch<T, kWidth> batch(x, p.residual, tile + threadIdx.x * kWidth, kThreads * kWidth, end);

  const TiledRows::Tile rows = planes.tile(tile);
  const int last = planes.place(rows, kTile<kWidth> - 1).row;
  Coefficients* table = &shared<Coefficients>();
#pragma unroll 1
  for (int i = threadIdx.x; i <= last; i += kThreads) {
    table[i] = coefficients(p, channels(rows.first_row + i).remainder);
  }
  __syncthreads();

  batch.finish(p, y, [&](int u, Coefficients(&k)[kWidth]) {
    const auto [row, left] = planes.place(rows, (u * kThreads + threadIdx.x) * kWidth);
    const Coefficients here = table[row], next = table[row + (left < kWidth)];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) k[i] = i < left ? here : next;
  });
}

// For shorter planes, as in channels-last data. `step` is a multiple of channels * inner, so each
// element of a thread's vector keeps its channel, and its coefficients stay in registers.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    normalise_interleaved(const T* __restrict__ x, Parameters<T> p, T* __restrict__ y, int64_t step,
                          int64_t end, Divider inner, Divider channels) {
  int64_t first = global_thread() * kWidth;
  if (first >= min(step, end)) return;
  Coefficients own[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i)
    own[i] = coefficients(p, channels(inner(first + i).quotient).remainder);
#pragma unroll 1
  for (; first < end; first += kUnroll * step) {
    Batch<T, kWidth>(x, p.residual, first, step, end)
        .finish(p, y, [&](int, Coefficients(&k)[kWidth]) {
#pragma unroll
          for (int i = 0; i < kWidth; ++i) k[i] = own[i];
        });
  }
}

template <class T, int kWidth>
void launch_planes(const Call& call, const Geometry& g, int64_t begin, int64_t end) {
  const TiledRows planes(g.inner, kTile<kWidth>);
  launch(call, normalise_planes<T, kWidth>, ceil_div(end - begin, kTile<kWidth>),
         planes.most_rows(kTile<kWidth>) * sizeof(Coefficients), call.in<T>(kInput),
         Parameters<T>(call), call.out<T>(0), begin, end, planes, Divider(g.channels));
}

template <class T, int kWidth>
void launch_interleaved(const Call& call, const Geometry& g, int64_t end) {
  // A thread takes enough vectors to pay for its coefficients, unless that leaves the chip idle.
  constexpr int64_t kVectorsPerThread = 16, kThreadsPerMultiprocessor = 1024;
  const int64_t vectors = end / kWidth, busy = multiprocessor_count() * kThreadsPerMultiprocessor;
  const int64_t threads =
      std::max(ceil_div(vectors, kVectorsPerThread), std::min(ceil_div(vectors, kUnroll), busy));
  const int64_t period = std::lcm<int64_t>(g.channels * g.inner, kWidth);
  const int64_t step = ceil_div(threads * kWidth, period) * period;
  launch(call, normalise_interleaved<T, kWidth>, ceil_div(std::min(step, end) / kWidth, kThreads),
         0, call.in<T>(kInput), Parameters<T>(call), call.out<T>(0), step, end, Divider(g.inner),
         Divider(g.channels));
}

}  // namespace

void batch_norm(const Call& call) {
  const Geometry g(call.problem);
  with_gpu_type(call.problem.data_type(), [&](auto type) {
    using T = decltype(type);
    constexpr int kWidth = kPerVector<T>;
    const int alignment =
        common_alignment({call.inputs[kInput], Parameters<T>(call).residual, call.outputs[0]});
    const int64_t in_vectors = alignment == kVectorBytes ? g.total() / kWidth * kWidth : 0;
    if (g.inner >= kWidth) {
      launch_planes<T, kWidth>(call, g, 0, in_vectors);
    } else {
      launch_interleaved<T, kWidth>(call, g, in_vectors);
    }
    launch_planes<T, 1>(call, g, in_vectors, g.total());
  });
}

}  // namespace opgraft::cuda

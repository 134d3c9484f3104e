// A task takes one piece of a frame through time, so the frame it reads twice is still in cache.
#include <numeric>

#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"
#include "ops/temporal_interlace/op.h"

namespace opgraft::OPGRAFT_ISA {
namespace {

using namespace interlace;

// Stands in for a piece of a frame outside the clip.
template <class T>
const T kZeros[kCpuPiece] = {};

// Calls fn(n, range, start) on each interlaced piece, and copies the others from `from` to `to`.
template <class T, class Fn>
void for_each_piece(const Call& call, const Geometry& g, const T* from, T* to, Fn fn) {
  const Pieces pieces(g, kCpuPiece);
  const int64_t piece_bytes = g.frames * std::min(g.run, kCpuPiece) * sizeof(T);
  parallel_ranges(call, g.clips * pieces.per_frame, piece_bytes, [&](int64_t first, int64_t last) {
    for (int64_t piece = first; piece < last; ++piece) {
      const int64_t n = piece / pieces.per_frame;
      const Pieces::Range range = pieces.range(g, piece % pieces.per_frame);
      const int64_t start = n * g.frames * g.frame + range.first;
      if (range.group < g.groups) {
        fn(n, range, start);
        continue;
      }
      for (int64_t t = 0, at = start; t < g.frames; ++t, at += g.frame) {
        std::memcpy(to + at, from + at, (range.last - range.first) * sizeof(T));
      }
    }
  });
}

template <class T>
const T* frame_or_zeros(const Geometry& g, const T* clip, int64_t t) {
  return inside(t, g.frames) ? clip + t * g.frame : kZeros<T>;
}

template <class T>
void forward(const Call& call) {
  const Geometry g(call.problem);
  const Reals<T> offsets(call, kOffset), gates(call, kGate);
  const T* x = call.in<T>(kInput);
  T* y = call.out<T>(0);
  for_each_piece(call, g, x, y, [&](int64_t n, const Pieces::Range& range, int64_t start) {
    const Tap<Wide<T>> tap(read(offsets, n * g.groups + range.group), g.frames);
    for (int64_t t = 0; t < g.frames; ++t) {
      const Wide<T> gate = read(gates, (n * g.frames + t) * g.groups + range.group);
      const Wide<T> near_weight = gate * tap.near, far_weight = gate * tap.far;
      const T* near = frame_or_zeros(g, x + start, t - tap.k);
      const T* far = frame_or_zeros(g, x + start, t - tap.k - 1);
      T* to = y + start + t * g.frame;
      for_each_vector<T>(0, range.last - range.first, [=](int64_t i, auto lanes) {
        store(to + i, near_weight * load(near + i, lanes) + far_weight * load(far + i, lanes),
              lanes);
      });
    }
  });
}

template <class T>
void backward(const Call& call) {
  using Real = Wide<T>;
  const Geometry g(call.problem);
  const Pieces pieces(g, kCpuPiece);
  const Reals<T> offsets(call, kOffset), gates(call, kGate);
  const T *x = call.in<T>(kInput), *dy = call.in<T>(kGradOutput);
  T* dx = call.out<T>(kGradInput);
  Real* partials = Workspace(call.workspace).take<Real>(pieces.partial_count);

  for_each_piece(call, g, dy, dx, [&](int64_t n, const Pieces::Range& range, int64_t start) {
    const int64_t row = n * g.groups + range.group;
    const Tap<Real> tap(read(offsets, row), g.frames);
    const auto gate = [&](int64_t t) {
      return inside(t, g.frames) ? read(gates, (n * g.frames + t) * g.groups + range.group) : 0;
    };
    for (int64_t u = 0; u < g.frames; ++u) {
      const Real near_weight = tap.near * gate(u + tap.k),
                 far_weight = tap.far * gate(u + tap.k + 1);
      const T* near = frame_or_zeros(g, dy + start, u + tap.k);
      const T* far = frame_or_zeros(g, dy + start, u + tap.k + 1);
      const int64_t at = start + u * g.frame;
      Vec<T> near_sum = {}, far_sum = {};
      for_each_vector<T>(0, range.last - range.first, [&](int64_t i, auto lanes) {
        const Vec<T> a = load(near + i, lanes), b = load(far + i, lanes);
        const Vec<T> value = load(x + at + i, lanes);
        near_sum += a * value;
        far_sum += b * value;
        store(dx + at + i, near_weight * a + far_weight * b, lanes);
      });
      Real* partial = partials + pieces.partial(g, row, u) + range.index;
      partial[0] = sum_lanes(near_sum);
      partial[pieces.per_run] = sum_lanes(far_sum);
    }
  });

  for (int64_t row = 0; row < g.clips * g.groups; ++row) {
    const Tap<Real> tap(read(offsets, row), g.frames);
    const auto total = [&](int64_t u, int side) {
      if (!inside(u, g.frames)) return 0.0;
      const Real* first = partials + pieces.partial(g, row, u) + side * pieces.per_run;
      return std::accumulate(first, first + pieces.per_run, 0.0);
    };
    double grad_offset = 0;
    for (int64_t t = 0; t < g.frames; ++t) {
      const int64_t at = (row / g.groups * g.frames + t) * g.groups + row % g.groups;
      const double near = total(t - tap.k, 0), far = total(t - tap.k - 1, 1);
      call.out<Real>(kGradGate)[at] = static_cast<Real>(tap.near * near + tap.far * far);
      grad_offset += read(gates, at) * (far - near);
    }
    call.out<Real>(kGradOffset)[row] = static_cast<Real>(grad_offset);
  }
}

}  // namespace

void temporal_interlace(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&](auto type) { forward<decltype(type)>(call); });
}

void temporal_interlace_backward(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&](auto type) { backward<decltype(type)>(call); });
}

}  // namespace opgraft::OPGRAFT_ISA

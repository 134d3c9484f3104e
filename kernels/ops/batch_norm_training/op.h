// What batch norm needs in order to train, in stages, so that ranks can exchange results in
// between. Each channel has M elements, and g is the output's gradient taken back through the
// activation.
//   moments:        mean, variance and r = 1 / sqrt(variance + eps). Inference then normalises.
//   backward_sums:  dweight = r * sum(g * (x - mean)),  dbias = sum(g)
//   backward_data:  dx = weight * r * (g - (dbias + r * (x - mean) * dweight) / M),  dresidual = g
//
// Forward moves 1.5 times the bytes of a copy, and backward 2.5 times. Sums are split by shape
// alone and merged in a fixed order, so results repeat bit for bit.
#pragma once

#include <cmath>
#include <numeric>

#include "ops/batch_norm/op.h"

namespace opgraft {

OPGRAFT_DECLARE_KERNELS(batch_norm_moments)
OPGRAFT_DECLARE_KERNELS(batch_norm_backward_sums)
OPGRAFT_DECLARE_KERNELS(batch_norm_backward_data)

namespace training {

using norm::Geometry;

enum Input {
  kInput,
  kGradOutput,
  kMean,
  kInvstd,
  kWeight,
  kBias,
  kResidual,
  kGradWeight,
  kGradBias
};
enum MomentOutput { kMeanOut, kVarOut, kInvstdOut, kUnbiasedOut };

// Never a sum of squares about zero, which cancels when the mean is large.
template <class Real>
struct Moments {
  OPGRAFT_PORTABLE void merge(const Moments& other) {
    const Real total = count + other.count, gap = other.mean - mean;
    if (other.count == 0) return;
    const Real share = count == 0 ? 1 : other.count / total;
    mean += gap * share;
    squares += other.squares + gap * count * share * gap;
    count = total;
  }

  // Takes in `more` elements, given the sum and the sum of squares of their distances from `mean`.
  OPGRAFT_PORTABLE void extend(Real more, Real distances, Real squared) {
    count += more;
    const Real some = count > 0 ? count : 1;
#ifdef __CUDA_ARCH__
    const Real move = __fdividef(distances, some);  // an exact quotient would take a branch
#else
    const Real move = distances / some;
#endif
    mean += move;
    squares += squared - distances * move;
  }

  Real count = 0, mean = 0, squares = 0;
};

template <class Real>
struct Sums {
  OPGRAFT_PORTABLE void merge(const Sums& other) {
    plain += other.plain;
    centred += other.centred;
  }

  Real plain = 0, centred = 0;  // of g, and of g * (x - mean)
};

template <class Out>
struct MomentWriter {
  explicit MomentWriter(const Call& call)
      : mean(call.out<Out>(kMeanOut)),
        var(call.out<Out>(kVarOut)),
        invstd(call.out<Out>(kInvstdOut)),
        unbiased(call.out<Out>(kUnbiasedOut)),
        eps(static_cast<Out>(call.problem.attrs.real("eps"))) {}

  template <class Real>
  OPGRAFT_PORTABLE void operator()(int64_t c, const Moments<Real>& m) const {
    const Real squares = m.squares < 0 ? 0 : m.squares;  // by rounding; NaN stays
    mean[c] = static_cast<Out>(m.mean);
    var[c] = static_cast<Out>(squares / (m.count > 1 ? m.count : 1));
    unbiased[c] = static_cast<Out>(squares / (m.count > 1 ? m.count - 1 : 1));
    invstd[c] = 1 / std::sqrt(var[c] + eps);
  }

  Out *mean, *var, *invstd, *unbiased, eps;
};

template <class T>
struct Backward {
  explicit Backward(const Call& call)
      : x(call.in<T>(kInput)),
        dy(call.in<T>(kGradOutput)),
        residual(call.in<T>(kResidual)),
        mean(call.in<Wide<T>>(kMean)),
        invstd(call.in<Wide<T>>(kInvstd)),
        weight(call, kWeight),
        bias(call, kBias),
        activation(activation_of(call.problem.attrs)) {}

  const T *x, *dy, *residual;
  const Wide<T>*mean, *invstd;
  Reals<T> weight, bias;
  Activation activation;
};

// How a sum is split. Long planes leave `splits` partial results for each channel. Short ones are
// summed as the columns of a matrix `period` elements wide, and leave `splits` for each column.
struct Split {
  OPGRAFT_PORTABLE int64_t partials() const { return splits * period; }

  bool by_columns;
  int64_t period, splits;
};

// On CUDA, planes up to twice as long go by columns too, if the columns are long enough for their
// means to be merged precisely.
constexpr int64_t kShortPlane = 32, kLongColumn = 32;

// A CPU task takes up to kCpuStrip columns. There are about kCpuTasks, as long as each has
// kCpuLeastElements to read.
constexpr int64_t kCpuStrip = 256, kCpuTasks = 64, kCpuLeastElements = 8192;

inline Split cpu_split(const Geometry& g) {
  const int64_t span = std::max<int64_t>(g.channels * g.inner, 1);
  const bool by_columns = g.inner < kShortPlane;
  const int64_t period = by_columns ? span * ceil_div(kCpuStrip / 4, span) : g.channels;
  const int64_t tasks = std::max<int64_t>(by_columns ? ceil_div(period, kCpuStrip) : period, 1);
  return {by_columns, period,
          std::min(ceil_div(kCpuTasks, tasks), ceil_div(g.total(), tasks * kCpuLeastElements))};
}

// A CUDA block takes up to kCudaStrip vectors of columns. About kCudaBlocks fill any GPU, whether
// there are 3 channels or 2,048, as long as each has kCudaLeastVectors to read.
constexpr int64_t kCudaStrip = 32, kCudaBlocks = 1024, kCudaLeastVectors = 2048;

inline Split cuda_split(const Geometry& g, int width) {
  const bool by_columns = g.inner < kShortPlane * (g.outer < kLongColumn ? 1 : 2);
  const int64_t period = by_columns ? std::lcm<int64_t>(g.channels * g.inner, width) : g.channels;
  const int64_t blocks =
      std::max<int64_t>(by_columns ? ceil_div(period / width, kCudaStrip) : period, 1);
  return {by_columns, period,
          std::min(ceil_div(kCudaBlocks, blocks),
                   ceil_div(g.total() / width, blocks * kCudaLeastVectors))};
}

// Where the partial results of a channel are: `count` of them, in a fixed order.
struct PartialsOf {
  PartialsOf(const Geometry& g, const Split& split)
      : inner(split.by_columns ? g.inner : 1),
        span(g.channels * inner),
        count(split.splits ? split.partials() / g.channels : 0) {}

  OPGRAFT_PORTABLE int64_t at(int64_t c, int64_t i) const {
    const int index = static_cast<int>(i), width = static_cast<int>(inner);
    return index / width * span + c * inner + index % width;
  }

  int64_t inner, span, count;
};

}  // namespace training
}  // namespace opgraft

// Batch norm with given statistics: y = act((x - mean) * scale + bias + residual), where
// scale = weight / sqrt(var + eps). The mean is subtracted first: folding it into the bias loses
// accuracy when it is large.
//
// Every layout and mode is [outer, channels, inner]. It is bound by memory bandwidth.
#pragma once

#include "common/activation.h"
#include "common/portable.h"
#include "core/call.h"

namespace opgraft {

OPGRAFT_DECLARE_KERNELS(batch_norm)

namespace norm {

constexpr int kInput = 0, kResidual = 1;
// The last inputs, counted from first_parameter().
enum Parameter { kMean, kVar, kWeight, kBias, kParameterCount };

inline int first_parameter(size_t input_count) {
  return static_cast<int>(input_count) - kParameterCount;
}

struct Geometry {
  explicit Geometry(const Problem& problem) {
    const Spec& x = problem.in[kInput];
    const bool per_activation = problem.attrs.integer("per_activation");
    const size_t first =
        problem.attrs.integer("channels_last") && !per_activation ? x.dims.size() - 1 : 1;
    const size_t last = per_activation ? x.dims.size() : first + 1;
    outer = x.count(0, first);
    channels = x.count(first, last);
    inner = x.count(last);
  }

  OPGRAFT_PORTABLE int64_t total() const { return outer * channels * inner; }

  int64_t outer, channels, inner;
};

template <class T>
struct Parameters {
  explicit Parameters(const Call& call)
      : Parameters(call, first_parameter(call.problem.in.size())) {}
  Parameters(const Call& call, int first)
      : residual(first > kResidual ? call.in<T>(kResidual) : nullptr),
        mean(call, first + kMean),
        var(call, first + kVar),
        weight(call, first + kWeight),
        bias(call, first + kBias),
        eps(static_cast<Wide<T>>(call.problem.attrs.real("eps"))),
        activation(activation_of(call.problem.attrs)) {}

  const T* residual;
  Reals<T> mean, var, weight, bias;
  Wide<T> eps;
  Activation activation;
};

// On CPU, planes shorter than this are handled with one coefficient for each element of a period:
// a whole number of channels * inner spans.
constexpr int64_t kShortPlane = 16;

inline int64_t cpu_period(const Geometry& g) {
  constexpr int64_t kLeastPeriod = 512;
  const int64_t span = g.channels * g.inner;
  return g.inner >= kShortPlane || span == 0 ? 0 : span * ceil_div(kLeastPeriod, span);
}

}  // namespace norm
}  // namespace opgraft

// Batch norm with given statistics: y = act((x - mean) * scale + bias + residual), where
// scale = weight / sqrt(var + eps). The mean is subtracted first: folding it into the bias loses
// accuracy when it is large.
//
// Every layout and mode is [outer, channels, inner]. It is bound by memory bandwidth.
#pragma once

#include <cfloat>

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

inline Attr eps_attr() { return {"eps", AttrType::kFloat, "added to the variance", 0, FLT_MAX}; }
inline Attr per_activation_attr() {
  return {"per_activation", AttrType::kInt, "1 for statistics of each element of a sample", 0, 1};
}
inline Attr channels_last_attr() {
  return {"channels_last", AttrType::kInt, "1 if channels are the last axis", 0, 1};
}

// The shape of anything that has one value for each channel.
inline Dims channel_shape(const Shapes& s) {
  const Dims& x = s.input(kInput);
  require(x.size() >= 2, "expected input of shape [N, C, ...], got ", x);
  if (s.attrs.integer("per_activation")) return {x.begin() + 1, x.end()};
  return {s.attrs.integer("channels_last") ? x.back() : x[1]};
}

inline void expect_channel_shape(Shapes& s, int input) {
  s.expect(input, channel_shape(s), s.attrs.integer("per_activation") ? "input.shape[1:]" : "[C]");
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

template <int kCoefficients>
size_t cpu_map_workspace(const Problem& problem, Device device) {
  const int64_t period = device == Device::kCpu ? cpu_period(Geometry(problem)) : 0;
  Workspace space;
  space.take<char>(kCoefficients * period * size_of(wide(problem.data_type())));
  return period ? space.bytes() : 0;
}

}  // namespace norm
}  // namespace opgraft

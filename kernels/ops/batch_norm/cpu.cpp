// Long planes broadcast one channel's coefficients. Short ones, as in channels-last data, read
// them from a table that repeats with the channels.
#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"
#include "ops/batch_norm/op.h"

namespace opgraft::OPGRAFT_ISA {
namespace {

using namespace norm;

template <class Value>
struct Coefficients {
  Value mean, scale, bias;
};

template <class T>
Coefficients<Wide<T>> coefficients(const Parameters<T>& p, int64_t c) {
  return {read(p.mean, c), read(p.weight, c) / std::sqrt(read(p.var, c) + p.eps), read(p.bias, c)};
}

// Normalises elements [first, last) of the row at `start`, with coefficients from at(i, lanes).
template <Activation kActivation, class T, class At>
OPGRAFT_INLINE void normalise(const Call& call, const T* residual, int64_t start, int64_t first,
                              int64_t last, At at) {
  const T* x = call.in<T>(kInput) + start;
  T* y = call.out<T>(0) + start;
  for_each_vector<T>(first, last, [=](int64_t i, auto lanes) {
    const auto k = at(i, lanes);
    Vec<T> value = (load(x + i, lanes) - k.mean) * k.scale + k.bias;
    if (residual) value += load(residual + start + i, lanes);
    store(y + i, activate<kActivation>(value), lanes);
  });
}

template <class T, Activation kActivation>
void apply(const Call& call) {
  const Geometry g(call.problem);
  const Parameters<T> p(call);
  const int64_t period = cpu_period(g);
  if (period == 0) {
    parallel_rows(call, g.outer * g.channels, g.inner, sizeof(T),
                  [&](int64_t row, int64_t first, int64_t last) {
                    const auto k = coefficients(p, row % g.channels);
                    normalise<kActivation>(call, p.residual, row * g.inner, first, last,
                                           [k](int64_t, auto) { return k; });
                  });
    return;
  }

  Wide<T>* table = Workspace(call.workspace).take<Wide<T>>(3 * period);
  const int64_t span = g.channels * g.inner;
  parallel_ranges(call, g.channels, 3 * g.inner * sizeof(Wide<T>),
                  [&](int64_t first, int64_t last) {
                    for (int64_t c = first; c < last; ++c) {
                      const auto k = coefficients(p, c);
                      for (int64_t at = c * g.inner; at < period; at += span) {
                        std::fill_n(table + at, g.inner, k.mean);
                        std::fill_n(table + period + at, g.inner, k.scale);
                        std::fill_n(table + 2 * period + at, g.inner, k.bias);
                      }
                    }
                  });
  parallel_rows(call, ceil_div(g.total(), period), period, sizeof(T),
                [&](int64_t row, int64_t first, int64_t last) {
                  last = std::min(last, g.total() - row * period);
                  normalise<kActivation>(
                      call, p.residual, row * period, first, last, [=](int64_t i, auto lanes) {
                        return Coefficients<Vec<T>>{load(table + i, lanes),
                                                    load(table + period + i, lanes),
                                                    load(table + 2 * period + i, lanes)};
                      });
                });
}

}  // namespace

void batch_norm(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&](auto type) {
    with_activation(activation_of(call.problem.attrs), [&](auto activation) {
      apply<decltype(type), decltype(activation)::value>(call);
    });
  });
}

}  // namespace opgraft::OPGRAFT_ISA

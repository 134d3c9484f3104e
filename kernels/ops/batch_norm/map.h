// Elementwise work with coefficients for each channel, on the CPU. Long planes broadcast one
// channel's coefficients. Short ones, as in channels-last data, read them from a table that repeats
// with the channels.
#pragma once

#include <array>

#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"
#include "ops/batch_norm/op.h"

namespace opgraft::OPGRAFT_ISA {

// coefficients(c) gives an array of scalars. apply(at, lanes, k) handles the vector at element
// `at`, and gets that array as scalars or as vectors. The workspace is norm::cpu_map_workspace.
template <class T, class Coefficients, class Apply>
void map_channels(const Call& call, Coefficients coefficients, Apply apply) {
  constexpr size_t kCount = std::tuple_size_v<decltype(coefficients(0))>;
  const norm::Geometry g(call.problem);
  const int64_t period = cpu_period(g);
  if (period == 0) {
    parallel_rows(call, g.outer * g.channels, g.inner, sizeof(T),
                  [&](int64_t row, int64_t first, int64_t last) {
                    const auto k = coefficients(row % g.channels);
                    const int64_t start = row * g.inner;
                    for_each_vector<T>(start + first, start + last,
                                       [=](int64_t at, auto lanes) { apply(at, lanes, k); });
                  });
    return;
  }

  Wide<T>* table = Workspace(call.workspace).take<Wide<T>>(kCount * period);
  parallel_ranges(call, g.channels, kCount * g.inner * sizeof *table,
                  [&](int64_t first, int64_t last) {
                    for (int64_t c = first; c < last; ++c) {
                      const auto k = coefficients(c);
                      for (int64_t at = c * g.inner; at < period; at += g.channels * g.inner) {
                        for (size_t j = 0; j < kCount; ++j)
                          std::fill_n(table + j * period + at, g.inner, k[j]);
                      }
                    }
                  });
  parallel_rows(call, ceil_div(g.total(), period), period, sizeof(T),
                [&](int64_t row, int64_t first, int64_t last) {
                  const int64_t start = row * period;
                  for_each_vector<T>(first, std::min(last, g.total() - start),
                                     [=](int64_t i, auto lanes) {
                                       Vec<T> k[kCount];
                                       for (size_t j = 0; j < kCount; ++j)
                                         k[j] = load(table + j * period + i, lanes);
                                       apply(start + i, lanes, k);
                                     });
                });
}

}  // namespace opgraft::OPGRAFT_ISA

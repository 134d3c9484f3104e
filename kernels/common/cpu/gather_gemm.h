// A matrix product whose right-hand side is gathered a panel at a time, and never leaves the L1
// cache: sums[o][p] += weights[o][k] * gathered[k][p], for one tile of pixels p.
//
// Vectors run across pixels and weights are broadcast, so weights need no packing, and a layer
// with one output wastes no lanes.
#pragma once

#include <algorithm>

#include "common/cpu/simd.h"

namespace opgraft::OPGRAFT_ISA {

template <class Real>
class GatherGemm {
 public:
  static constexpr int kVectors = 3;
  static constexpr int kPixels = kVectors * kLanes<Real>;
  static constexpr int kMaxOutputs = 256;
  using Row = Vec<Real>[kVectors];

  // `weights` is [outputs, depth].
  GatherGemm(const Real* weights, int64_t depth, int outputs)
      : weights_(weights), depth_(depth), outputs_(outputs) {}

  // Gives the next `count` rows of the right-hand side to fill. There is room to write a vector's
  // lanes of rows, which is also the most that may be asked for.
  OPGRAFT_INLINE Row* next_rows(int count) {
    if (filled_ + count > kPanelDepth) flush();
    filled_ += count;
    return panel_ + filled_ - count;
  }

  // Adds the filled rows' products to the sums.
  void flush() {
    multiply<kRegisterRows>(weights_, depth_, filled_, sums, outputs_);
    weights_ += filled_;
    filled_ = 0;
  }

  Row sums[kMaxOutputs];

 private:
  static constexpr int kPanelDepth = 96;
  // With kVectors, this fills the vector registers with sums.
  static constexpr int kRegisterRows = kVectorBytes == 64 ? 8 : kVectorBytes == 32 ? 4 : 3;

  template <int kRows>
  void multiply(const Real* weights, int64_t stride, int count, Row* to, int outputs) const {
    for (; outputs >= kRows; outputs -= kRows, to += kRows, weights += kRows * stride) {
      multiply_rows<kRows>(weights, stride, count, to);
    }
    if constexpr (kRows > 1) multiply<kRows / 2>(weights, stride, count, to, outputs);
  }

  template <int kRows>
  __attribute__((noinline)) void multiply_rows(const Real* weights, int64_t stride, int count,
                                               Row* to) const {
    Row sum[kRows] = {};
    for (int k = 0; k < count; ++k) {
      const Vec<Real> a = panel_[k][0], b = panel_[k][1], c = panel_[k][2];
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const Vec<Real> weight = splat(weights[r * stride + k]);
        sum[r][0] += weight * a;
        sum[r][1] += weight * b;
        sum[r][2] += weight * c;
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      for (int v = 0; v < kVectors; ++v) to[r][v] += sum[r][v];
    }
  }

  Row panel_[kPanelDepth + kLanes<Real>];
  const Real* weights_;
  int64_t depth_;
  int outputs_, filled_ = 0;
};

}  // namespace opgraft::OPGRAFT_ISA

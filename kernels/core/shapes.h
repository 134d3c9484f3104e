// What an operator's shape rule reads and writes.
#pragma once

#include <optional>
#include <vector>

#include "core/dim.h"
#include "core/op.h"

namespace opgraft {

// A dimension that an adapter does not know yet.
inline constexpr int64_t kUnknown = -1;

using Extents = std::vector<int64_t>;

class Shapes {
 public:
  // Runs op's rule. An absent input is nullopt; negative extents become symbols.
  Shapes(const Op& op, const Attrs& attrs, const std::vector<std::optional<Extents>>& inputs);

  bool has(int index) const { return present_[index]; }
  const Dims& input(int index) const { return inputs_.at(index); }
  // Also checks the rank. `axes` names them for the message, as in "[N, C]".
  const Dims& input(int index, size_t rank, const char* axes) const;
  // Checks an input's whole shape, or records the shape that an absent one would have.
  void expect(int index, const Dims& dims, const char* axes);
  void output(Dims dims) { outputs_.push_back(std::move(dims)); }

  const std::vector<Dims>& inputs() const { return inputs_; }
  const std::vector<Dims>& outputs() const { return outputs_; }

  const Attrs& attrs;

 private:
  const Op& op_;
  std::vector<bool> present_;
  std::vector<Dims> inputs_, outputs_;
};

}  // namespace opgraft

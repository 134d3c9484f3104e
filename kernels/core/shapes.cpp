#include "core/shapes.h"

#include <algorithm>

namespace opgraft {

Shapes::Shapes(const Op& op, const Attrs& attrs, const std::vector<std::optional<Extents>>& inputs)
    : attrs(attrs), op_(op) {
  try {
    require(inputs.size() == op.inputs.size(), "expected ", op.inputs.size(), " inputs, got ",
            inputs.size());
    for (const std::optional<Extents>& extents : inputs) {
      const int index = static_cast<int>(inputs_.size());
      present_.push_back(extents.has_value());
      Dims& dims = inputs_.emplace_back();
      if (!extents) continue;
      for (int64_t extent : *extents) {
        dims.push_back(extent < 0 ? Dim::of_input(index, static_cast<int>(dims.size())) : extent);
      }
    }
    op.shapes(*this);
  } catch (const Error& error) {
    fail(error.fault, op.name, ": ", error.what());
  }
}

const Dims& Shapes::input(int index, size_t rank, const char* axes) const {
  require(inputs_[index].size() == rank, "expected ", op_.inputs[index].name, " of shape ", axes,
          ", got ", inputs_[index]);
  return inputs_[index];
}

void Shapes::expect(int index, const Dims& dims, const char* axes) {
  Dims& got = inputs_[index];
  if (!present_[index]) got = dims;
  require(std::equal(got.begin(), got.end(), dims.begin(), dims.end(), may_equal), "expected ",
          op_.inputs[index].name, " of shape ", axes, " = ", dims, ", got ", got);
}

}  // namespace opgraft

#include "core/shapes.h"

#include <algorithm>

namespace opgraft {

Shapes::Shapes(const Op& op, const Attrs& attrs, const std::vector<std::optional<Extents>>& inputs)
    : attrs(attrs), op_(op) {
  try {
    require(op.takes(inputs.size()), "expected ", op.inputs.size(), " inputs, got ", inputs.size());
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
    const size_t given = outputs_.size(), described = op.outputs.size();
    if (op.outputs.back().list ? given < described : given != described)
      fail(Fault::kRuntime, "the shape rule gave ", given, " outputs of ", described);
    for (const Dims& dims : outputs_) {
      for (const Dim& dim : dims)
        require(may_be_at_most(0, dim), "expected sizes that give an output, got one of ", dims);
    }
  } catch (const Error& error) {
    fail(error.fault, op.name, ": ", error.what());
  }
}

const Dims& Shapes::input(int index, size_t rank, const char* axes) const {
  require(inputs_.at(index).size() == rank, "expected ", op_.input(index).name, " of shape ", axes,
          ", got ", inputs_[index]);
  return inputs_[index];
}

void Shapes::expect(int index, const Dims& dims, const char* axes) {
  Dims& got = inputs_.at(index);
  if (!present_[index]) got = dims;
  require(std::equal(got.begin(), got.end(), dims.begin(), dims.end(), may_equal), "expected ",
          op_.input(index).name, " of shape ", axes, " = ", dims, ", got ", got);
}

}  // namespace opgraft

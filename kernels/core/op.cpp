#include "core/op.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace opgraft {
namespace {

// The first choice is what an output gets when no input has its role.
std::vector<DType> choices(Role role, DType data) {
  switch (role) {
    case Role::kData: return {DType::kF32, DType::kF16, DType::kBF16, DType::kF64};
    case Role::kReal:
      if (data != wide(data)) return {wide(data), data};
      [[fallthrough]];
    case Role::kWide: return {wide(data)};
    case Role::kIndex: return {DType::kI32, DType::kI64};
    case Role::kLong: return {DType::kI64};
    default: return {DType::kI32, DType::kBool};
  }
}

std::string spell(const std::vector<DType>& types) {
  std::string text;
  for (size_t i = 0; i < types.size(); ++i) {
    text += join(i == 0 ? "" : i + 1 == types.size() ? " or " : ", ", name_of(types[i]));
  }
  return text;
}

void extend(const Op& op, const Signature& start, std::vector<Signature>& all) {
  const size_t next = start.size();
  if (next == op.inputs.size()) {
    Signature& whole = all.emplace_back(start);
    for (DType type : output_types(op, start)) whole.push_back(type);
    return;
  }
  std::vector<DType> options = choices(op.inputs[next].role, next ? start[0] : DType::kAbsent);
  for (size_t i = 0; i < next; ++i) {
    if (op.inputs[i].role == op.inputs[next].role) options = {start[i]};
  }
  for (DType type : options) {
    if (type == DType::kF64 || type == DType::kBool) continue;
    Signature longer = start;
    longer.push_back(type);
    extend(op, longer, all);
  }
}

}  // namespace

std::string describe_type(const Attr& attr) {
  if (attr.type == AttrType::kInts) return join("a list of ", attr.length, " integers");
  return attr.type == AttrType::kInt ? "an integer" : "a float";
}

std::vector<Signature> graph_signatures(const Op& op) {
  std::vector<Signature> all;
  extend(op, {}, all);
  return all;
}

std::vector<DType> output_types(const Op& op, const std::vector<DType>& inputs) {
  require(inputs.size() == op.inputs.size(), op.name, ": expected ", op.inputs.size(),
          " inputs, got ", inputs.size());
  std::map<Role, size_t> first_with;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Arg& arg = op.inputs[i];
    if (inputs[i] == DType::kAbsent && arg.when_absent) continue;
    const size_t first = first_with.emplace(arg.role, i).first->second;
    const std::vector<DType> allowed =
        first == i ? choices(arg.role, inputs[0]) : std::vector<DType>{inputs[first]};
    if (std::find(allowed.begin(), allowed.end(), inputs[i]) == allowed.end()) {
      fail(Fault::kType, op.name, ": expected ", arg.name, " to be ", spell(allowed),
           first == i ? "" : join(" like ", op.inputs[first].name), ", got ", name_of(inputs[i]));
    }
  }
  std::vector<DType> outputs;
  for (const Arg& arg : op.outputs) {
    const auto found = first_with.find(arg.role);
    outputs.push_back(found == first_with.end() ? choices(arg.role, inputs[0])[0]
                                                : inputs[found->second]);
  }
  return outputs;
}

Attrs::Attrs(const Op& op, std::vector<double> values) : op_(&op), values_(std::move(values)) {
  size_t count = 0;
  for (const Attr& attr : op.attrs) count += attr.length;
  require(count == values_.size(), op.name, ": expected ", count, " attribute values, got ",
          values_.size());
  const double* value = values_.data();
  for (const Attr& attr : op.attrs) {
    for (int i = 0; i < attr.length; ++i, ++value) {
      if (*value >= attr.min && *value <= attr.max) continue;
      const bool high = *value > attr.max;
      fail(Fault::kValue, op.name, ": expected ", attr.name, " to be at ",
           high ? "most " : "least ", high ? attr.max : attr.min, ", got ", *value);
    }
  }
}

HeightWidth Attrs::pair(std::string_view name, int index) const {
  const double* value = find(name) + 2 * index;
  return {static_cast<int64_t>(value[0]), static_cast<int64_t>(value[1])};
}

const double* Attrs::find(std::string_view name) const {
  const double* value = values_.data();
  for (const Attr& attr : op_->attrs) {
    if (name == attr.name) return value;
    value += attr.length;
  }
  fail(Fault::kRuntime, "internal error: the descriptor has no attribute ", name);
}

}  // namespace opgraft

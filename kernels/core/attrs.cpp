#include "core/attrs.h"

#include <algorithm>

#include "core/op.h"

namespace opgraft {
namespace {

void check(const Op& op, const Attr& attr, const Numbers& given) {
  require(attr.takes(given.size()), op.name, ": expected ", attr.name, " to be ",
          attr.describe_type(), ", got ", given.size(), " values");
  double low = attr.min, high = attr.max;
  if (!attr.is_real()) low = std::max(low, -kMaxIntAttr), high = std::min(high, kMaxIntAttr);
  if (!attr.choices.empty()) low = 0, high = static_cast<double>(attr.choices.size() - 1);
  for (double value : given) {
    if (value >= low && value <= high) continue;
    const bool above = value > high;
    fail(Fault::kValue, op.name, ": expected ", attr.name, " to be at ", above ? "most " : "least ",
         above ? high : low, ", got ", value);
  }
}

}  // namespace

bool Attr::takes(size_t count) const {
  if (!is_list()) return count == 1;
  return length == kAnyLength ? count > 0 : count == static_cast<size_t>(length);
}

std::string Attr::describe_type() const {
  if (!is_list()) return is_real() ? "a float" : "an integer";
  return join("a list of ", length == kAnyLength ? "one or more" : join(length),
              is_real() ? " floats" : " integers");
}

Attrs::Attrs(const Op& op, std::vector<Numbers> values) : op_(&op), values_(std::move(values)) {
  require(values_.size() == op.attrs.size(), op.name, ": expected ", op.attrs.size(),
          " attributes, got ", values_.size());
  for (size_t i = 0; i < values_.size(); ++i) check(op, op.attrs[i], values_[i]);
}

std::string_view Attrs::choice(std::string_view name) const {
  return op_->attrs[position(name)].choices.at(integer(name));
}

HeightWidth Attrs::pair(std::string_view name, int index) const {
  const std::vector<double>& items = list(name);
  return {static_cast<int64_t>(items.at(2 * index)), static_cast<int64_t>(items.at(2 * index + 1))};
}

size_t Attrs::position(std::string_view name) const {
  for (size_t i = 0; i < op_->attrs.size(); ++i) {
    if (name == op_->attrs[i].name) return i;
  }
  fail(Fault::kRuntime, "the descriptor has no attribute ", name);
}

}  // namespace opgraft

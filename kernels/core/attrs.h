// An operator's attributes: what the descriptor says of each, and the values that a node has.
#pragma once

#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace opgraft {

struct Op;

enum class AttrType { kInt, kFloat, kInts, kFloats };

// No integer attribute is further from 0 than this.
inline constexpr double kMaxIntAttr = 1 << 30;
// For a list that may have one item or more.
inline constexpr int kAnyLength = 0;

// One attribute's value: a number, or the items of a list.
struct Numbers : std::vector<double> {
  Numbers() = default;
  Numbers(double number) : std::vector<double>{number} {}
  Numbers(std::initializer_list<double> items) : std::vector<double>(items) {}
};

struct Attr {
  const char* name = nullptr;
  AttrType type = AttrType::kInt;
  const char* doc = "";
  double min = -INFINITY, max = INFINITY;
  int length = kAnyLength;  // of a list
  // Makes an integer one of these. Python gives the name; files and engines store its position.
  std::vector<const char*> choices = {};
  // For a call, a node or a plugin that leaves the attribute out.
  Numbers default_value = {};

  bool is_list() const { return type == AttrType::kInts || type == AttrType::kFloats; }
  bool is_real() const { return type == AttrType::kFloat || type == AttrType::kFloats; }
  bool takes(size_t count) const;
  // "an integer", "a float" or "a list of 2 integers", for messages.
  std::string describe_type() const;
};

struct HeightWidth {
  int64_t h, w;
};

// Values in the descriptor's order, checked against its ranges.
class Attrs {
 public:
  Attrs(const Op& op, std::vector<Numbers> values);

  double real(std::string_view name) const { return list(name)[0]; }
  int64_t integer(std::string_view name) const { return static_cast<int64_t>(real(name)); }
  std::string_view choice(std::string_view name) const;
  const std::vector<double>& list(std::string_view name) const { return values_[position(name)]; }
  // The index-th (height, width) pair of a list.
  HeightWidth pair(std::string_view name, int index = 0) const;
  const std::vector<Numbers>& values() const { return values_; }

 private:
  size_t position(std::string_view name) const;

  const Op* op_;
  std::vector<Numbers> values_;
};

}  // namespace opgraft

// A dimension: a known number, or a short expression over the inputs' unknown dimensions.
#pragma once

#include <cstdint>
#include <memory>
#include <ostream>
#include <vector>

namespace opgraft {

class Dim {
 public:
  enum class Kind { kConstant, kInput, kAdd, kSub, kMul, kDiv, kMin, kMax };

  Dim(int64_t value = 0) : value_(value) {}  // implicit, so that rules read as arithmetic
  static Dim of_input(int input, int axis);
  // Folds constants. Division rounds down.
  static Dim combine(Kind kind, const Dim& left, const Dim& right);

  // Friends, so that they do not hide CUDA's min and max from kernels.
  friend Dim min(const Dim& a, const Dim& b) { return combine(Kind::kMin, a, b); }
  friend Dim max(const Dim& a, const Dim& b) { return combine(Kind::kMax, a, b); }

  Kind kind() const;
  bool known() const { return !node_; }
  int64_t value() const { return value_; }
  int input() const;
  int axis() const;
  const Dim& left() const;
  const Dim& right() const;

 private:
  struct Node;
  int64_t value_;
  std::shared_ptr<const Node> node_;
};

using Dims = std::vector<Dim>;

inline Dim operator+(const Dim& a, const Dim& b) { return Dim::combine(Dim::Kind::kAdd, a, b); }
inline Dim operator-(const Dim& a, const Dim& b) { return Dim::combine(Dim::Kind::kSub, a, b); }
inline Dim operator*(const Dim& a, const Dim& b) { return Dim::combine(Dim::Kind::kMul, a, b); }
inline Dim operator/(const Dim& a, const Dim& b) { return Dim::combine(Dim::Kind::kDiv, a, b); }

// These hold unless known numbers disprove them. The rule runs again, on numbers, before a launch.
inline bool may_equal(const Dim& a, const Dim& b) {
  return !a.known() || !b.known() || a.value() == b.value();
}
inline bool may_be_at_most(const Dim& a, const Dim& b) {
  return !a.known() || !b.known() || a.value() <= b.value();
}
inline bool may_be_positive_multiple(const Dim& a, const Dim& of) {
  if (!may_be_at_most(1, a) || !may_be_at_most(1, of)) return false;
  return !a.known() || !of.known() || a.value() % of.value() == 0;
}

// Unknown dimensions print as "?".
std::ostream& operator<<(std::ostream& out, const Dim& dim);
std::ostream& operator<<(std::ostream& out, const Dims& dims);

}  // namespace opgraft

#include "core/dim.h"

#include <algorithm>

#include "core/error.h"

namespace opgraft {

struct Dim::Node {
  Kind kind;
  int input, axis;
  Dim left, right;
};

namespace {

int64_t fold(Dim::Kind kind, int64_t a, int64_t b) {
  int64_t result = 0;
  bool overflow = false;
  switch (kind) {
    case Dim::Kind::kAdd: overflow = __builtin_add_overflow(a, b, &result); break;
    case Dim::Kind::kSub: overflow = __builtin_sub_overflow(a, b, &result); break;
    case Dim::Kind::kMul: overflow = __builtin_mul_overflow(a, b, &result); break;
    case Dim::Kind::kDiv:
      require(b > 0, "expected a positive size to divide by, got ", b);
      return a / b - (a % b < 0);
    case Dim::Kind::kMin: return std::min(a, b);
    default: return std::max(a, b);
  }
  require(!overflow, "a size does not fit in 64 bits");
  return result;
}

}  // namespace

Dim Dim::of_input(int input, int axis) {
  Dim dim;
  dim.node_ = std::make_shared<Node>(Node{Kind::kInput, input, axis, {}, {}});
  return dim;
}

Dim Dim::combine(Kind kind, const Dim& left, const Dim& right) {
  if (left.known() && right.known()) return fold(kind, left.value(), right.value());
  // Identities matter: a size-preserving convolution should give back its input's dimension.
  if (right.known()) {
    const int64_t constant = right.value();
    if (kind == Kind::kSub) return left + (0 - right);
    if (kind == Kind::kAdd && constant == 0) return left;
    if ((kind == Kind::kMul || kind == Kind::kDiv) && constant == 1) return left;
    if (kind == Kind::kAdd && left.kind() == Kind::kAdd && left.right().known()) {
      return left.left() + (left.right() + right);
    }
  }
  Dim dim;
  dim.node_ = std::make_shared<Node>(Node{kind, 0, 0, left, right});
  return dim;
}

Dim::Kind Dim::kind() const { return node_ ? node_->kind : Kind::kConstant; }
int Dim::input() const { return node_->input; }
int Dim::axis() const { return node_->axis; }
const Dim& Dim::left() const { return node_->left; }
const Dim& Dim::right() const { return node_->right; }

std::ostream& operator<<(std::ostream& out, const Dim& dim) {
  return dim.known() ? out << dim.value() : out << '?';
}

std::ostream& operator<<(std::ostream& out, const Dims& dims) {
  out << '[';
  for (size_t i = 0; i < dims.size(); ++i) out << (i ? ", " : "") << dims[i];
  return out << ']';
}

}  // namespace opgraft

// TensorRT's shape expressions, evaluated at two points: the shapes that run, and the profile's
// largest.
#pragma once

#include <NvInferRuntime.h>

#include <algorithm>
#include <deque>
#include <stdexcept>

namespace driver {

class Expression final : public nvinfer1::IDimensionExpr, nvinfer1::apiv::VDimensionExpr {
 public:
  Expression(int64_t actual, int64_t largest, bool constant)
      : actual(actual), largest(largest), constant(constant) {
    mImpl = this;
  }

  static const Expression& of(const nvinfer1::IDimensionExpr& base) {
    return static_cast<const Expression&>(base);
  }

  const int64_t actual, largest;
  const bool constant;

 private:
  bool isConstant() const override { return constant; }
  int64_t getConstantValue() const override { return constant ? actual : INT64_MIN; }
  bool isSizeTensor() const override { return false; }
};

class Expressions final : public nvinfer1::IExprBuilder, nvinfer1::apiv::VExprBuilder {
 public:
  Expressions() { mImpl = this; }

  const Expression* make(int64_t actual, int64_t largest, bool constant) {
    return &made_.emplace_back(actual, largest, constant);
  }

 private:
  using Base = nvinfer1::IDimensionExpr;
  using Operation = nvinfer1::DimensionOperation;

  static int64_t apply(Operation operation, int64_t a, int64_t b) {
    switch (operation) {
      case Operation::kSUM: return a + b;
      case Operation::kSUB: return a - b;
      case Operation::kPROD: return a * b;
      case Operation::kFLOOR_DIV: return a / b - (a % b < 0);
      case Operation::kMIN: return std::min(a, b);
      case Operation::kMAX: return std::max(a, b);
      default: throw std::logic_error("an operation that shape rules do not have");
    }
  }

  const Base* constant(int64_t value) override { return make(value, value, true); }
  const Base* operation(Operation operation, const Base& first, const Base& second) override {
    const Expression &a = Expression::of(first), &b = Expression::of(second);
    return make(apply(operation, a.actual, b.actual), apply(operation, a.largest, b.largest),
                a.constant && b.constant);
  }
  const Base* declareSizeTensor(int32_t, const Base&, const Base&) override { return nullptr; }

  std::deque<Expression> made_;
};

}  // namespace driver

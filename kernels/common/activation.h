// The activations that operators fuse. The numbers are stored in ONNX files and engines.
#pragma once

#include <type_traits>

#include "core/op.h"

namespace opgraft {

enum class Activation { kNone = 0, kRelu = 1, kRelu6 = 2, kSilu = 3 };

inline Attr activation_attr() {
  Attr attr = {"activation", AttrType::kInt, "applied last"};
  attr.choices = {"none", "relu", "relu6", "silu"};
  return attr;
}

inline Activation activation_of(const Attrs& attrs) {
  return static_cast<Activation>(attrs.integer("activation"));
}

// Calls fn with the activation as a compile-time constant.
template <class Fn>
void with_activation(Activation activation, Fn&& fn) {
  switch (activation) {
    case Activation::kNone: return fn(std::integral_constant<Activation, Activation::kNone>{});
    case Activation::kRelu: return fn(std::integral_constant<Activation, Activation::kRelu>{});
    case Activation::kRelu6: return fn(std::integral_constant<Activation, Activation::kRelu6>{});
    case Activation::kSilu: return fn(std::integral_constant<Activation, Activation::kSilu>{});
  }
}

}  // namespace opgraft

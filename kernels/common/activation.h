// The activations that operators fuse. The numbers are stored in ONNX files and engines.
#pragma once

#include <type_traits>

#include "core/op.h"

namespace opgraft {

enum class Activation { kNone = 0, kRelu = 1, kRelu6 = 2, kSilu = 3 };

inline constexpr Attr kActivationAttr = {"activation", AttrType::kInt,
                                         "0 none, 1 ReLU, 2 ReLU6, 3 SiLU", 0, 3};

inline Activation activation_of(const Attrs& attrs) {
  return static_cast<Activation>(attrs.integer(kActivationAttr.name));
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

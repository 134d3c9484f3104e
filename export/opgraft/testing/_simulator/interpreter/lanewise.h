// Makes an operation from a function of one lane's operands. Its signature gives their types.
#pragma once

#include <utility>

#include "interpreter/warp.h"

namespace simulator {

template <class Fn, class... Args, size_t... kIndex>
void run_lanewise(Warp& warp, const Instruction& instruction, Mask active,
                  std::index_sequence<kIndex...>) {
  Register& result = warp.operand(instruction, 0);
  const Register* sources[] = {&warp.operand(instruction, kIndex + 1)...};
  const auto compute = [&](int lane) {
    result.set(lane, Fn{}(sources[kIndex]->template get<Args>(lane)...));
  };
  if (active == kAllLanes) {
#pragma GCC ivdep
    for (int lane = 0; lane < kLanes; ++lane) compute(lane);
  } else {
    for (; active; active &= active - 1) compute(std::countr_zero(active));
  }
}

template <class Fn, class Result, class... Args>
Operation lanewise(Result (Fn::*)(Args...) const) {
  const auto run = [](Warp& warp, const Instruction& instruction, Mask active) {
    run_lanewise<Fn, Args...>(warp, instruction, active, std::index_sequence_for<Args...>{});
  };
  return {run, 1 + sizeof...(Args)};
}

template <class Fn>
Operation lanewise(Fn) {
  return lanewise(&Fn::operator());
}

// PTX's name for a type, such as ".s32".
template <class T>
std::string suffix() {
  const char* kind = std::is_floating_point_v<T> ? ".f" : std::is_signed_v<T> ? ".s" : ".u";
  return kind + std::to_string(8 * sizeof(T));
}

// The name of the untyped bits of that size, such as ".b32".
template <class T>
std::string bits_suffix() {
  return ".b" + std::to_string(8 * sizeof(T));
}

}  // namespace simulator

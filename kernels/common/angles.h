// The sine and cosine of an angle in radians, on either device.
#pragma once

#include <cmath>

#include "common/portable.h"

namespace opgraft {

template <class Real>
OPGRAFT_PORTABLE void sine_and_cosine(Real angle, Real& sin, Real& cos) {
#ifdef __CUDA_ARCH__
  // sincosf keeps a table on the stack, for huge angles.
  sincospif(static_cast<float>(fmod(angle * M_1_PI, 2.0)), &sin, &cos);
#else
  sin = std::sin(angle), cos = std::cos(angle);
#endif
}

}  // namespace opgraft

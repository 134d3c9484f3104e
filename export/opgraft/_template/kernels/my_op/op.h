// output = input * sigmoid(sharpness * gate), for each element.
#pragma once

#include "core/call.h"

namespace opgraft {

OPGRAFT_DECLARE_KERNELS(my_op_forward)

enum Input { kInput, kGate };  // in the descriptor's order

}  // namespace opgraft

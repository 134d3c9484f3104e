// The one list of operators. Each is described in kernels/ops/<folder>/op.cpp.
#include "core/op.h"

#define OPGRAFT_OPERATORS(X)     \
  X(tin_shift)                   \
  X(temporal_interlace)          \
  X(temporal_interlace_backward) \
  X(batch_norm)                  \
  X(batch_norm_add)              \
  X(batch_norm_moments)          \
  X(batch_norm_backward_sums)    \
  X(batch_norm_backward_data)    \
  X(masked_conv2d)               \
  X(masked_im2col)               \
  X(masked_col2im)               \
  X(ms_deform_attn)              \
  X(ms_deform_attn_backward)     \
  X(deform_conv2d)               \
  X(deform_conv2d_backward)      \
  X(nms_padded)                  \
  X(nms_rotated_padded)          \
  X(box_iou_rotated)

namespace opgraft {

#define OPGRAFT_DECLARE(name) Op describe_##name();
OPGRAFT_OPERATORS(OPGRAFT_DECLARE)

const std::vector<Op>& registry() {
#define OPGRAFT_DESCRIBE(name) describe_##name(),
  // Never destroyed: hosts hold on to kernels and plugins while the process exits.
  static const auto* ops = new std::vector<Op>{OPGRAFT_OPERATORS(OPGRAFT_DESCRIBE)};
  return *ops;
}

}  // namespace opgraft

#include "ops/batch_norm/op.h"

namespace opgraft {
namespace {

using namespace norm;

void shapes(Shapes& s) {
  const int first = first_parameter(s.inputs().size());
  for (int i = first; i < first + kParameterCount; ++i) expect_channel_shape(s, i);
  if (first > kResidual) s.expect(kResidual, s.input(kInput), "input.shape");
  s.output(s.input(kInput));
}

}  // namespace

Op describe_batch_norm() {
  return {"batch_norm",
          "OpgraftBatchNorm",
          1,
          "Normalises by given statistics: "
          "`output = activation((input - mean) / sqrt(var + eps) * weight + bias)`. "
          "A negative `var + eps` gives NaN.",
          {{"input", Role::kData, "[N, C, ...], or [N, ..., C] with `channels_last`"},
           {"mean", Role::kReal, "[C], or input.shape[1:] with `per_activation`"},
           {"var", Role::kReal, "like mean"},
           {"weight", Role::kReal, "like mean", 1.0},
           {"bias", Role::kReal, "like mean", 0.0}},
          {{"output", Role::kData, "like input"}},
          {kEpsAttr, kPerActivationAttr, kChannelsLastAttr, kActivationAttr},
          shapes,
          cpu_map_workspace<3>,
          OPGRAFT_KERNELS(batch_norm),
          Prefer::kBodyWhenFusable};
}

Op describe_batch_norm_add() {
  Op op = describe_batch_norm();
  op.name = "batch_norm_add";
  op.onnx_type = "OpgraftBatchNormAdd";
  op.doc = "`OpgraftBatchNorm` with a residual, which is added before the activation.";
  op.inputs.insert(op.inputs.begin() + kResidual, {"residual", Role::kData, "like input"});
  return op;
}

}  // namespace opgraft

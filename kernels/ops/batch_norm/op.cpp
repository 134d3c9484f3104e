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
  return {
      .name = "batch_norm",
      .onnx_type = "OpgraftBatchNorm",
      .doc =
          "Normalises by given statistics: "
          "`output = activation((input - mean) / sqrt(var + eps) * weight + bias)`. "
          "A negative `var + eps` gives NaN.",
      .inputs = {{"input", Role::kData, "[N, C, ...], or [N, ..., C] with `channels_last`"},
                 {"mean", Role::kReal, "[C], or input.shape[1:] with `per_activation`"},
                 {"var", Role::kReal, "like mean"},
                 {.name = "weight", .role = Role::kReal, .doc = "like mean", .when_absent = 1.0},
                 {.name = "bias", .role = Role::kReal, .doc = "like mean", .when_absent = 0.0}},
      .outputs = {{"output", Role::kData, "like input"}},
      .attrs = {eps_attr(), per_activation_attr(), channels_last_attr(), activation_attr()},
      .shapes = shapes,
      .workspace = cpu_map_workspace<3>,
      .kernels = OPGRAFT_KERNELS(batch_norm),
      .prefer = Prefer::kBodyWhenFusable,
      .max_bodies = 1,
  };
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

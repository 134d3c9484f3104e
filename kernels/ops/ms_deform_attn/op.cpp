#include "ops/ms_deform_attn/op.h"

namespace opgraft {
namespace {

using namespace attention;

Dims check_inputs(Shapes& s) {
  const Dims& value = s.input(kValue, 4, "[B, S, heads, D]");
  const Dims& at = s.input(kLocations, 6, "[B, Q, heads, L, P, 2]");
  s.expect(kLocations, {value[0], at[1], value[2], at[3], at[4], 2}, "[B, Q, heads, L, P, 2]");
  s.expect(kWeights, {value[0], at[1], value[2], at[3], at[4]}, "[B, Q, heads, L, P]");
  s.expect(kShapes, {at[3], 2}, "[L, 2]");
  s.expect(kStarts, {at[3]}, "[L]");
  for (const Dim& size : {value[1], value[3], at[3], at[4], at[3] * at[4]}) {
    require(may_be_at_most(size, kMaxSize), "expected S, D and L * P to be at most ", kMaxSize,
            ", got ", size);
  }
  return {value[0], at[1], value[2] * value[3]};
}

void forward_shapes(Shapes& s) { s.output(check_inputs(s)); }

void backward_shapes(Shapes& s) {
  s.expect(kGradOutput, check_inputs(s), "[B, Q, heads * D]");
  for (int input : {kValue, kLocations, kWeights}) s.output(s.input(input));
}

size_t workspace(const Problem& problem, Device device) {
  if (device == Device::kCuda) return 0;
  Workspace space;
  CpuScratch{problem, space};
  return space.bytes();
}

}  // namespace

Op describe_ms_deform_attn() {
  return {
      .name = "ms_deform_attn",
      .onnx_type = "OpgraftMSDeformAttn",
      .doc =
          "Sums `attention_weights` times bilinear samples of each level at "
          "`(x * W - 0.5, y * H - 0.5)`. Outside a level, and at a location that is not finite, "
          "a sample is 0. Levels that do not add up to S, or do not lie inside it, are an error on "
          "the CPU; on CUDA and in the body, a level that does not lie inside is skipped.",
      .inputs = {{"value", Role::kData, "[B, S, heads, D]"},
                 {"spatial_shapes", Role::kIndex, "[L, 2], as (H, W)"},
                 {"level_start_index", Role::kIndex, "[L], along S"},
                 {.name = "sampling_locations",
                  .role = Role::kReal,
                  .doc = "[B, Q, heads, L, P, 2], as (x, y) from 0 to 1",
                  .coordinates = true},
                 {"attention_weights", Role::kReal, "[B, Q, heads, L, P]"}},
      .outputs = {{"output", Role::kData, "[B, Q, heads * D]"}},
      .shapes = forward_shapes,
      .workspace = workspace,
      .kernels = OPGRAFT_KERNELS(ms_deform_attn),
      .max_bodies = 1,
  };
}

Op describe_ms_deform_attn_backward() {
  Op op = describe_ms_deform_attn();
  op.name = "ms_deform_attn_backward";
  op.onnx_type = nullptr;
  op.doc = "The gradients of ms_deform_attn.";
  op.inputs.push_back({"grad_output", Role::kData, "[B, Q, heads * D]"});
  op.outputs = {{"grad_value", Role::kWide, "[B, S, heads, D]"},
                {"grad_locations", Role::kWide, "[B, Q, heads, L, P, 2]"},
                {"grad_weights", Role::kWide, "[B, Q, heads, L, P]"}};
  op.shapes = backward_shapes;
  op.workspace = nullptr;
  op.kernels = OPGRAFT_KERNELS(ms_deform_attn_backward);
  return op;
}

}  // namespace opgraft

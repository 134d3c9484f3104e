#include "ops/ms_deform_attn/op.h"

#include <numeric>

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

Dims check_ragged_inputs(Shapes& s) {
  const std::vector<double>& points = s.attrs.list("points");
  const int64_t levels = points.size();
  require(levels <= kMaxListedLevels, "expected points to list at most ", kMaxListedLevels,
          " levels, got ", levels);
  const auto samples = static_cast<int64_t>(std::accumulate(points.begin(), points.end(), 0.0));
  const Dims& value = s.input(kValue, 4, "[B, S, heads, D]");
  const Dims& at = s.input(kLocations, 5, "[B, Q, heads, sum(points), 2]");
  s.expect(kLocations, {value[0], at[1], value[2], samples, 2}, "[B, Q, heads, sum(points), 2]");
  s.expect(kWeights, {value[0], at[1], value[2], samples}, "[B, Q, heads, sum(points)]");
  s.expect(kShapes, {levels, 2}, "[len(points), 2]");
  s.expect(kStarts, {levels}, "[len(points)]");
  for (const Dim& size : {value[1], value[3], Dim(samples)}) {
    require(may_be_at_most(size, kMaxSize), "expected S, D and sum(points) to be at most ",
            kMaxSize, ", got ", size);
  }
  return {value[0], at[1], value[2] * value[3]};
}

template <Dims (*check)(Shapes&)>
void forward_shapes(Shapes& s) {
  s.output(check(s));
}

template <Dims (*check)(Shapes&)>
void backward_shapes(Shapes& s) {
  s.expect(kGradOutput, check(s), "[B, Q, heads * D]");
  for (int input : {kValue, kLocations, kWeights}) s.output(s.input(input));
}

size_t workspace(const Problem& problem, Device device) {
  if (device == Device::kCuda) return 0;
  Workspace space;
  CpuScratch{problem, space};
  return space.bytes();
}

Op backward_of(Op op) {
  op.onnx_type = nullptr;
  op.inputs.push_back({"grad_output", Role::kData, "[B, Q, heads * D]"});
  op.outputs = {{"grad_value", Role::kWide, "[B, S, heads, D]"},
                {"grad_locations", Role::kWide, "like sampling_locations"},
                {"grad_weights", Role::kWide, "like attention_weights"}};
  op.workspace = nullptr;
  op.kernels = OPGRAFT_KERNELS(ms_deform_attn_backward);
  return op;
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
      .shapes = forward_shapes<check_inputs>,
      .workspace = workspace,
      .kernels = OPGRAFT_KERNELS(ms_deform_attn),
      .max_bodies = 1,
  };
}

Op describe_ms_deform_attn_backward() {
  Op op = backward_of(describe_ms_deform_attn());
  op.name = "ms_deform_attn_backward";
  op.doc = "The gradients of ms_deform_attn.";
  op.shapes = backward_shapes<check_inputs>;
  return op;
}

Op describe_ms_deform_attn_ragged() {
  Op op = describe_ms_deform_attn();
  op.name = "ms_deform_attn_ragged";
  op.onnx_type = "OpgraftMSDeformAttnRagged";
  op.doc =
      "`OpgraftMSDeformAttn` with its own number of points on each level. K is the sum of "
      "`points`, and along it the samples of each level follow those of the level before.";
  op.inputs[kLocations].doc = "[B, Q, heads, K, 2], as (x, y) from 0 to 1";
  op.inputs[kWeights].doc = "[B, Q, heads, K]";
  op.attrs = {{"points", AttrType::kInts,
               "one count for each of the L levels, of which there are at most 16", 1}};
  op.shapes = forward_shapes<check_ragged_inputs>;
  return op;
}

Op describe_ms_deform_attn_ragged_backward() {
  Op op = backward_of(describe_ms_deform_attn_ragged());
  op.name = "ms_deform_attn_ragged_backward";
  op.doc = "The gradients of ms_deform_attn_ragged.";
  op.shapes = backward_shapes<check_ragged_inputs>;
  return op;
}

}  // namespace opgraft

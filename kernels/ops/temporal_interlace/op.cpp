#include "ops/temporal_interlace/op.h"

namespace opgraft {
namespace {

using namespace interlace;

void forward_shapes(Shapes& s) {
  const Dims& x = s.input(kInput, 4, "[N, T, C, HW]");
  const Dim groups = s.input(kOffset, 2, "[N, G]")[1];
  s.expect(kOffset, {x[0], groups}, "[N, G]");
  s.expect(kGate, {x[0], x[1], groups}, "[N, T, G]");
  const int64_t leading = s.attrs.integer("channels");
  require(may_be_at_most(leading, x[2]), "expected channels to be at most the input's ", x[2],
          ", got ", leading);
  const Dim channels = leading ? leading : x[2];
  require(may_be_positive_multiple(channels, groups), "expected the channel count to be a ",
          "positive multiple of offset's ", groups, " groups, got ", channels);
  s.output(x);
}

void backward_shapes(Shapes& s) {
  forward_shapes(s);
  s.expect(kGradOutput, s.input(kInput), "[N, T, C, HW]");
  s.output(s.input(kOffset));
  s.output(s.input(kGate));
}

size_t backward_workspace(const Problem& problem, Device device) {
  const Pieces pieces(Geometry(problem), device == Device::kCpu ? kCpuPiece : kCudaPiece);
  Workspace space;
  space.take<char>(pieces.partial_count * size_of(wide(problem.data_type())));
  return space.bytes();
}

}  // namespace

Op describe_temporal_interlace() {
  return {
      .name = "temporal_interlace",
      .onnx_type = "OpgraftTemporalInterlace",
      .doc =
          "Shifts each group of channels along time by a fraction of a frame, and gates it: "
          "`output[t] = gate[t] * ((1 - f) * input[t - k] + f * input[t - k - 1])` with "
          "`k = floor(offset)` and `f = offset - k`. Frames outside the clip are 0. An offset that "
          "is not finite gives NaN.",
      .inputs =
          {{"input", Role::kData, "[N, T, C, HW]"},
           {.name = "offset", .role = Role::kReal, .doc = "[N, G], in frames", .coordinates = true},
           {"gate", Role::kReal, "[N, T, G]"}},
      .outputs = {{"output", Role::kData, "[N, T, C, HW]"}},
      .attrs = {{"channels", AttrType::kInt,
                 "how many leading channels the G groups cover, or 0 for all; the rest are copied",
                 0, kMaxIntAttr}},
      .shapes = forward_shapes,
      .kernels = OPGRAFT_KERNELS(temporal_interlace),
      .max_bodies = 1,
  };
}

Op describe_temporal_interlace_backward() {
  Op op = describe_temporal_interlace();
  op.name = "temporal_interlace_backward";
  op.onnx_type = nullptr;
  op.doc = "The gradients of temporal_interlace.";
  op.inputs.push_back({"grad_output", Role::kData, "[N, T, C, HW]"});
  op.outputs = {{"grad_input", Role::kData, "[N, T, C, HW]"},
                {"grad_offset", Role::kWide, "[N, G]"},
                {"grad_gate", Role::kWide, "[N, T, G]"}};
  op.shapes = backward_shapes;
  op.workspace = backward_workspace;
  op.kernels = OPGRAFT_KERNELS(temporal_interlace_backward);
  return op;
}

}  // namespace opgraft

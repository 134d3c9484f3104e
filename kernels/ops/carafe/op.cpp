#include "ops/carafe/op.h"

namespace opgraft {
namespace {

using namespace reassembly;

constexpr double kMaxKernelSize = 255, kMaxScale = 255;

Dims check_inputs(Shapes& s) {
  const int64_t size = s.attrs.integer("kernel_size"), groups = s.attrs.integer("groups");
  const int64_t scale = s.attrs.integer("scale_factor");
  const MapDims small = check_map(s, kFeatures);
  require(size % 2, "expected an odd kernel_size, got ", size);
  require(may_be_positive_multiple(small.channels, groups),
          "expected channels that are a multiple of groups = ", groups, ", got ", small.channels);
  const MapDims large = {small.images, small.channels, small.height * scale, small.width * scale};
  check_map_sides(large.height, large.width);
  s.expect(kMasks, {large.images, groups * size * size, large.height, large.width},
           "[N, groups * kernel_size^2, H * scale_factor, W * scale_factor]");
  return large.in_layout(s.attrs.integer("channels_last"));
}

void forward_shapes(Shapes& s) { s.output(check_inputs(s)); }

void backward_shapes(Shapes& s) {
  require(s.attrs.integer("channels_last"), "expected channels_last to be 1");
  s.expect(kGradOutput, check_inputs(s), "[N, H * scale_factor, W * scale_factor, C]");
  for (int input : {kFeatures, kMasks}) s.output(s.input(input));
}

size_t workspace(const Problem& problem, Device) { return room_for_copies(problem, kFeatures); }

}  // namespace

Op describe_carafe() {
  return {
      .name = "carafe",
      .onnx_type = "OpgraftCarafe",
      .doc =
          "Content-aware upsampling. With k for `kernel_size`, s for `scale_factor` and g for the "
          "group of channel c, `output[n, c, y, x]` is the sum over i and j of "
          "`masks[n, (g * k + i) * k + j, y, x] * features[n, c, y // s + i - k // 2, "
          "x // s + j - k // 2]`. Terms outside the image are left out.",
      .inputs = {{.name = "features",
                  .doc = "[N, C, H, W], or [N, H, W, C] with `channels_last`",
                  .image = true},
                 {"masks", Role::kData, "[N, groups * k * k, H * s, W * s]"}},
      .outputs = {{.name = "output",
                   .doc = "[N, C, H * s, W * s], or with `channels_last` C comes last",
                   .image = true}},
      .attrs = {{"kernel_size", AttrType::kInt, "k, which is odd", 1, kMaxKernelSize},
                {"groups", AttrType::kInt, "runs of channels that each have their own masks", 1,
                 kMaxIntAttr},
                {"scale_factor", AttrType::kInt, "s", 1, kMaxScale},
                channels_last_attr()},
      .shapes = forward_shapes,
      .workspace = workspace,
      .kernels = OPGRAFT_KERNELS(carafe),
      .max_bodies = 1,
  };
}

Op describe_carafe_backward() {
  Op op = describe_carafe();
  op.name = "carafe_backward";
  op.onnx_type = nullptr;
  op.doc = "The gradients of carafe.";
  op.inputs.push_back({"grad_output", Role::kData, "[N, H * s, W * s, C]"});
  op.outputs = {{"grad_features", Role::kData, "[N, H, W, C]"},
                {"grad_masks", Role::kWide, "[N, groups * k * k, H * s, W * s]"}};
  op.shapes = backward_shapes;
  op.workspace = nullptr;
  op.kernels = OPGRAFT_KERNELS(carafe_backward);
  return op;
}

}  // namespace opgraft

#include "ops/rotated_feature_align/op.h"

namespace opgraft {
namespace {

using namespace refinement;

void forward_shapes(Shapes& s) {
  const int64_t points = s.attrs.integer("points");
  require(points == 1 || points == 5, "expected points to be 1 or 5, got ", points);
  const MapDims map = check_map(s, kFeatures);
  s.expect(kBoxes, {map.images, map.height, map.width, kFields}, "[N, H, W, 5]");
  s.output(s.input(kFeatures));
}

void backward_shapes(Shapes& s) {
  require(s.attrs.integer("channels_last"), "expected channels_last to be 1");
  forward_shapes(s);
}

size_t workspace(const Problem& problem, Device) { return room_for_copies(problem, kFeatures); }

}  // namespace

Op describe_rotated_feature_align() {
  return {
      .name = "rotated_feature_align",
      .onnx_type = "OpgraftRotatedFeatureAlign",
      .doc =
          "Adds to each pixel the bilinear sample at the centre of its box, and with 5 `points` "
          "those at the corners too. Up to one pixel outside the image a sample has the edge's "
          "value. Further out, and at a point that is not finite, it is 0.",
      .inputs = {{.name = "features",
                  .doc = "[N, C, H, W], or [N, H, W, C] with `channels_last`",
                  .image = true},
                 {.name = "boxes",
                  .role = Role::kReal,
                  .doc = "[N, H, W, 5], as (centre y, centre x, width, height, radians)",
                  .coordinates = true}},
      .outputs = {{.name = "output", .doc = "like `features`", .image = true}},
      .attrs = {{"spatial_scale", AttrType::kFloat, "from the boxes' units to pixels", 1e-30, 1e30},
                {"points", AttrType::kInt, "1 or 5", 1, 5},
                channels_last_attr()},
      .shapes = forward_shapes,
      .workspace = workspace,
      .kernels = OPGRAFT_KERNELS(rotated_feature_align),
      .max_bodies = 1,
  };
}

Op describe_rotated_feature_align_backward() {
  Op op = describe_rotated_feature_align();
  op.name = "rotated_feature_align_backward";
  op.onnx_type = nullptr;
  op.doc = "The gradient of rotated_feature_align.";
  op.inputs[kFeatures] = {"grad_output", Role::kData, "[N, H, W, C]"};
  op.outputs = {{"grad_features", Role::kWide, "[N, H, W, C]"}};
  op.shapes = backward_shapes;
  op.workspace = nullptr;
  op.kernels = OPGRAFT_KERNELS(rotated_feature_align_backward);
  return op;
}

}  // namespace opgraft

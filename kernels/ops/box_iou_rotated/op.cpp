#include "ops/box_iou_rotated/op.h"

namespace opgraft {
namespace {

using namespace rotated_iou;

void shapes(Shapes& s) {
  const bool aligned = s.attrs.integer("aligned");
  const Dim rows = s.input(kFirst, 2, "[N, 5]")[0], columns = s.input(kSecond, 2, "[M, 5]")[0];
  s.expect(kFirst, {rows, 5}, "[N, 5]");
  s.expect(kSecond, {aligned ? rows : columns, 5}, aligned ? "[N, 5]" : "[M, 5]");
  s.output({rows, aligned ? 1 : columns});
}

// Room for every box, and for the CPU's last vector.
size_t workspace(const Problem& problem, Device) {
  constexpr int kMostLanes = 16;
  const Settings s(problem);
  Workspace space;
  space.take<RotatedBox<double>>(s.rows + s.columns + kMostLanes);
  return space.bytes();
}

}  // namespace

Op describe_box_iou_rotated() {
  return {
      .name = "box_iou_rotated",
      .onnx_type = "OpgraftBoxIouRotated",
      .doc =
          "The intersection of rotated boxes over their union, from 0 to 1. A box with a side that "
          "is not positive, an area below 1e-14 or a value that is not finite overlaps nothing.",
      .inputs = {{.name = "boxes1",
                  .role = Role::kData,
                  .doc = "[N, 5], as (cx, cy, w, h, radians)",
                  .coordinates = true},
                 {.name = "boxes2", .role = Role::kData, .doc = "[M, 5]", .coordinates = true}},
      .outputs = {{"output", Role::kData, "[N, M], or [N, 1] with `aligned`"}},
      .attrs = {{"over_first", AttrType::kInt, "1 to divide by the first box's area instead", 0, 1},
                {"aligned", AttrType::kInt, "1 to pair each box with the one at its index", 0, 1},
                {"clockwise", AttrType::kInt, "1 if an angle turns x towards y", 0, 1}},
      .shapes = shapes,
      .workspace = workspace,
      .kernels = OPGRAFT_KERNELS(box_iou_rotated),
      .precision = Precision::kWide,
      .max_bodies = 1,
  };
}

}  // namespace opgraft

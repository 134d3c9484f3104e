#include "ops/roi_pool/op.h"

namespace opgraft {
namespace {

using namespace pool;

constexpr double kMaxOutputSide = 1024;

void forward_shapes(Shapes& s) {
  const Dim count = s.input(kBoxes, 2, "[K, 5]")[0];
  s.expect(kBoxes, {count, kFields}, "[K, 5]");
  const MapDims pooled = {count, check_map(s, kInput).channels, s.attrs.integer("output_height"),
                          s.attrs.integer("output_width")};
  s.output(pooled.in_layout(s.attrs.integer("channels_last")));
  s.output(pooled.in_layout(false));
}

void backward_shapes(Shapes& s) {
  const char* axes = "[K, C, output_height, output_width]";
  const Dims& grad = s.input(kGradOutput, 4, axes);
  s.expect(kGradBoxes, {grad[0], kFields}, "[K, 5]");
  s.expect(kGradArgmax, grad, axes);
  const Dims& like = s.input(kLike, 4, "[N, 0, H, W]");
  check_map_sides(like[2], like[3]);
  s.output({like[0], grad[1], like[2], like[3]});
}

size_t workspace(const Problem& problem, Device) { return room_for_copies(problem, kInput); }

}  // namespace

Op describe_roi_pool() {
  return {
      .name = "roi_pool",
      .doc =
          "Cuts each box into bins, and gives the largest pixel that each touches, or 0 if there "
          "is none. As in mmcv, a box includes its last pixel and is not rounded. The first of "
          "equal pixels wins, and so does the first NaN. A box that is not finite, or names no "
          "image of the batch, is an error on the CPU, and gives NaN on CUDA.",
      .inputs = {{"input", Role::kData, "[N, C, H, W], or [N, H, W, C] with `channels_last`"},
                 {"boxes", Role::kReal, "[K, 5], as (image, x1, y1, x2, y2)"}},
      .outputs = {{"output", Role::kData,
                   "[K, C, output_height, output_width], or with `channels_last` C comes last"},
                  {"argmax", Role::kIndex,
                   "[K, C, output_height, output_width], as y * W + x, or -1 for no pixel"}},
      .attrs = {{"output_height", AttrType::kInt, "bins down a box", 1, kMaxOutputSide},
                {"output_width", AttrType::kInt, "bins across a box", 1, kMaxOutputSide},
                {"spatial_scale", AttrType::kFloat, "from the boxes' units to pixels", 1e-30, 1e30},
                channels_last_attr()},
      .shapes = forward_shapes,
      .workspace = workspace,
      .kernels = OPGRAFT_KERNELS(roi_pool),
  };
}

Op describe_roi_pool_backward() {
  return {
      .name = "roi_pool_backward",
      .doc =
          "The gradient of roi_pool. An image or a pixel that does not exist is an error on the "
          "CPU, and is skipped on CUDA.",
      .inputs = {{"grad_output", Role::kData, "[K, C, output_height, output_width]"},
                 {"boxes", Role::kReal, "[K, 5]; only the images are read"},
                 {"argmax", Role::kIndex, "what roi_pool gives"},
                 {"like", Role::kData, "[N, 0, H, W]; only its shape is read"}},
      .outputs = {{"grad_input", Role::kWide, "[N, C, H, W]"}},
      .shapes = backward_shapes,
      .kernels = OPGRAFT_KERNELS(roi_pool_backward),
  };
}

}  // namespace opgraft

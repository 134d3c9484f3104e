#include "ops/roi_align/op.h"

namespace opgraft {
namespace {

using namespace roi;

constexpr double kMaxOutputSide = 1024;
constexpr double kLeastScale = 1e-30, kLargestScale = 1e30;

// Gives the number of channels.
Dim check_pyramid(Shapes& s, int first) {
  const int count = static_cast<int>(s.inputs().size()) - first;
  require(count <= kMaxLevels, "expected at most ", kMaxLevels, " levels, got ", count);
  const size_t scales = s.attrs.list("spatial_scales").size();
  require(scales == static_cast<size_t>(count), "expected one of spatial_scales for each of the ",
          count, " levels, got ", scales);
  const MapDims finest = check_map(s, first);
  for (int input = first + 1; input < first + count; ++input) {
    const MapDims level = check_map(s, input);
    const MapDims wanted = {finest.images, finest.channels, level.height, level.width};
    s.expect(input, wanted.in_layout(s.attrs.integer("channels_last")), map_axes(s));
  }
  return finest.channels;
}

// `fields` is 0 where a box may be of either kind.
Dims pooled_shape(Shapes& s, int boxes, int fields, const Dim& channels) {
  const char* axes = fields == kPlainFields ? "[K, 5]" : fields ? "[K, 6]" : "[K, 5] or [K, 6]";
  const Dims& given = s.input(boxes, 2, axes);
  if (!fields) fields = may_equal(given[1], kRotatedFields) ? kRotatedFields : kPlainFields;
  s.expect(boxes, {given[0], fields}, axes);
  const MapDims pooled = {given[0], channels, s.attrs.integer("output_height"),
                          s.attrs.integer("output_width")};
  return pooled.in_layout(s.attrs.integer("channels_last") == 1);
}

Dims pairs_of(Dims dims) {
  dims.insert(dims.begin(), 2);
  return dims;
}

template <int kFields>
void single_shapes(Shapes& s) {
  s.output(pooled_shape(s, 1, kFields, check_map(s, 0).channels));
}

template <int kFields>
void pyramid_shapes(Shapes& s) {
  s.output(pooled_shape(s, 0, kFields, check_pyramid(s, 1)));
}

void argmax_shapes(Shapes& s) {
  require(s.attrs.integer("channels_last") == 1, "expected channels_last to be 1");
  s.output(pairs_of(pooled_shape(s, 0, 0, check_pyramid(s, 1))));
}

void backward_shapes(Shapes& s) {
  require(s.attrs.integer("channels_last") == 1, "expected channels_last to be 1");
  require(s.has(kArgmax) == (s.attrs.choice("mode") == "max"),
          "expected argmax in the mode max, and in no other");
  check_pyramid(s, kLike);
  const char* axes = "[K, output_height, output_width, C]";
  const Dims pooled = pooled_shape(s, kGradBoxes, 0, s.input(kGradOutput, 4, axes)[3]);
  s.expect(kGradOutput, pooled, axes);
  s.expect(kArgmax, pairs_of(pooled), "[2, K, output_height, output_width, C]");
  for (size_t input = kLike; input < s.inputs().size(); ++input) {
    const Dims& level = s.inputs()[input];
    s.output({level[0], level[1], level[2], pooled[3]});
  }
}

Dims check_deformable(Shapes& s) {
  const Dims pooled = pooled_shape(s, kBoxes, kPlainFields, check_map(s, kInput).channels);
  s.expect(kOffset,
           {pooled[0], 2, s.attrs.integer("output_height"), s.attrs.integer("output_width")},
           "[K, 2, output_height, output_width]");
  return pooled;
}

void deformable_shapes(Shapes& s) { s.output(check_deformable(s)); }

void deformable_backward_shapes(Shapes& s) {
  require(s.attrs.integer("channels_last") == 1, "expected channels_last to be 1");
  s.expect(kDeformedGrad, check_deformable(s), "[K, output_height, output_width, C]");
  for (int input : {kInput, kOffset}) s.output(s.input(input));
}

size_t workspace(const Problem& problem, Device) {
  const Inputs inputs(problem);
  return room_for_copies(problem, inputs.first_level, inputs.levels);
}

Arg boxes(const char* doc) {
  return {.name = "boxes",
          .role = Role::kReal,
          .doc = doc,
          .coordinates = true,
          .jumps = true,
          .names_images = true};
}

void rotate(Op& op, int input) {
  op.inputs[input] = boxes("[K, 6], as (image, centre x, centre y, width, height, radians)");
  op.attrs.push_back({"clockwise", AttrType::kInt,
                      "1 if a positive angle turns the x axis towards the y axis", 0, 1});
}

}  // namespace

Op describe_roi_align() {
  return {
      .name = "roi_align",
      .onnx_type = "OpgraftRoiAlign",
      .doc =
          "Cuts each box into bins, and gives the mean or the largest of a grid of bilinear "
          "samples in each. Up to one pixel outside the image a sample has the edge's value, and "
          "further out it is 0. A bin with no samples is 0, and a box that is not finite gives "
          "NaN. A box that names no image of the batch, or needs more than 2048 samples along a "
          "side of a bin, is an error in the CPU kernel, and gives NaN on CUDA and in the body.",
      .inputs = {{.name = "input",
                  .doc = "[N, C, H, W], or [N, H, W, C] with `channels_last`",
                  .image = true},
                 boxes("[K, 5], as (image, x1, y1, x2, y2)")},
      .outputs = {{.name = "output",
                   .doc =
                       "[K, C, output_height, output_width], or with `channels_last` C comes last",
                   .image = true}},
      .attrs = {{"output_height", AttrType::kInt, "bins down a box", 1, kMaxOutputSide},
                {"output_width", AttrType::kInt, "bins across a box", 1, kMaxOutputSide},
                {"spatial_scale", AttrType::kFloat, "from the boxes' units to the input's pixels",
                 kLeastScale, kLargestScale},
                {"sampling_ratio", AttrType::kInt,
                 "samples along each side of a bin, or 0 for its length in pixels, rounded up", 0,
                 kMaxSamples},
                {"aligned", AttrType::kInt,
                 "1 moves the box back by half a pixel; 0 makes its sides at least one pixel", 0,
                 1},
                {.name = "mode", .doc = "what a bin gives", .choices = {"avg", "max"}},
                channels_last_attr()},
      .shapes = single_shapes<kPlainFields>,
      .workspace = workspace,
      .kernels = OPGRAFT_KERNELS(roi_align),
      .rows = Rows::kMixed,
      .max_bodies = 1,
  };
}

Op describe_roi_align_rotated() {
  Op op = describe_roi_align();
  op.name = "roi_align_rotated";
  op.onnx_type = "OpgraftRoiAlignRotated";
  op.doc = "`OpgraftRoiAlign` for boxes that are turned about their centres.";
  op.shapes = single_shapes<kRotatedFields>;
  rotate(op, 1);
  return op;
}

Op describe_pyramid_roi_align() {
  Op op = describe_roi_align();
  op.name = "pyramid_roi_align";
  op.onnx_type = "OpgraftPyramidRoiAlign";
  op.doc =
      "`OpgraftRoiAlign` on the level that suits each box: "
      "`floor(log2(sqrt(width * height) / finest_scale + 1e-6))`, or the nearest that there is.";
  op.inputs = {op.inputs[1],
               {.name = "features",
                .doc = "1 to 8 levels, finest first, each [N, C, H, W], or [N, H, W, C] with "
                       "`channels_last`",
                .list = true,
                .image = true}};
  op.attrs[2] = {"spatial_scales", AttrType::kFloats,
                 "from the boxes' units to each level's pixels", kLeastScale, kLargestScale};
  op.attrs.back() = {"channels_last", AttrType::kInt,
                     "1 if channels are the last axis, or 2 if only those of `features` are", 0, 2};
  op.attrs.push_back({"finest_scale", AttrType::kFloat,
                      "a box of twice this size is the smallest on the second level", kLeastScale,
                      kLargestScale});
  op.attrs.push_back({"box_scale", AttrType::kFloat,
                      "enlarges a box about its centre, after its level is chosen", kLeastScale,
                      kLargestScale});
  op.shapes = pyramid_shapes<kPlainFields>;
  op.max_bodies = kMaxLevels;
  return op;
}

Op describe_pyramid_roi_align_rotated() {
  Op op = describe_pyramid_roi_align();
  op.name = "pyramid_roi_align_rotated";
  op.onnx_type = "OpgraftPyramidRoiAlignRotated";
  op.doc = "`OpgraftPyramidRoiAlign` for boxes that are turned about their centres.";
  op.shapes = pyramid_shapes<kRotatedFields>;
  rotate(op, 0);
  return op;
}

Op describe_deform_roi_pool() {
  Op op = describe_roi_align();
  op.name = "deform_roi_pool";
  op.onnx_type = "OpgraftDeformRoiPool";
  op.doc =
      "The aligned mean of `OpgraftRoiAlign`, with each bin moved by `gamma * offset` times the "
      "box's width and height. A bin whose offset is not finite is 0.";
  op.inputs.push_back({.name = "offset",
                       .role = Role::kReal,
                       .doc = "[K, 2, output_height, output_width], with x before y",
                       .coordinates = true});
  std::erase_if(op.attrs, [](const Attr& attr) {
    return attr.name == std::string_view("aligned") || attr.name == std::string_view("mode");
  });
  op.attrs.push_back(
      {"gamma", AttrType::kFloat, "scales the offsets", -kLargestScale, kLargestScale});
  op.shapes = deformable_shapes;
  return op;
}

Op describe_deform_roi_pool_backward() {
  Op op = describe_deform_roi_pool();
  op.name = "deform_roi_pool_backward";
  op.onnx_type = nullptr;
  op.doc = "The gradients of deform_roi_pool.";
  op.inputs.push_back({"grad_output", Role::kData, "[K, output_height, output_width, C]"});
  op.outputs = {{"grad_input", Role::kWide, "[N, H, W, C]"},
                {"grad_offset", Role::kWide, "[K, 2, output_height, output_width]"}};
  op.shapes = deformable_backward_shapes;
  op.workspace = nullptr;
  op.kernels = OPGRAFT_KERNELS(deform_roi_pool_backward);
  return op;
}

Op describe_roi_align_argmax() {
  Op op = describe_pyramid_roi_align_rotated();
  op.name = "roi_align_argmax";
  op.onnx_type = nullptr;
  op.doc = "Where the largest sample of each bin lies, for boxes of either kind.";
  op.inputs[0] = boxes("[K, 5] or [K, 6]");
  op.outputs = {{"argmax", Role::kWide, "[2, K, output_height, output_width, C], y before x"}};
  op.shapes = argmax_shapes;
  op.workspace = nullptr;
  op.kernels = OPGRAFT_KERNELS(roi_align_argmax);
  return op;
}

Op describe_roi_align_backward() {
  Op op = describe_roi_align_argmax();
  op.name = "roi_align_backward";
  op.doc = "The gradient of each level, for boxes of either kind.";
  op.inputs = {
      {"grad_output", Role::kData, "[K, output_height, output_width, C]"},
      op.inputs[0],
      {"argmax", Role::kWide, "what roi_align_argmax gives, in the mode max", kNowhere},
      {.name = "like", .doc = "[N, H, W, 0] for each level; only its shape is read", .list = true}};
  op.outputs = {{.name = "grads", .role = Role::kWide, .doc = "[N, H, W, C]", .list = true}};
  op.shapes = backward_shapes;
  op.kernels = OPGRAFT_KERNELS(roi_align_backward);
  return op;
}

}  // namespace opgraft

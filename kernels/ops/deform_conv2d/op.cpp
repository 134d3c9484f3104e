#include "ops/deform_conv2d/op.h"

namespace opgraft {
namespace {

using namespace deform;

conv::Sizes check_inputs(Shapes& s) {
  const conv::Sizes sizes = conv::check_shapes(s, kWeight);
  const int64_t groups = s.attrs.integer("offset_groups");
  require(may_be_positive_multiple(sizes.inputs, groups),
          "expected input channels that are a multiple of offset_groups = ", groups, ", got ",
          sizes.inputs);
  const Dim planes = s.input(kWeight)[2] * s.input(kWeight)[3] * groups;
  s.expect(kOffset, {sizes.batch, planes * 2, sizes.height, sizes.width},
           "[N, 2 * offset_groups * kh * kw, Ho, Wo]");
  s.expect(kMask, {sizes.batch, planes, sizes.height, sizes.width},
           "[N, offset_groups * kh * kw, Ho, Wo]");
  return sizes;
}

void forward_shapes(Shapes& s) {
  const conv::Sizes sizes = check_inputs(s);
  s.expect(kBias, {sizes.outputs}, "[O]");
  s.output(sizes.output);
}

void backward_shapes(Shapes& s) {
  require(s.attrs.integer("channels_last"), "expected channels_last to be 1");
  const conv::Sizes sizes = check_inputs(s);
  const Dim taps = s.input(kWeight)[2] * s.input(kWeight)[3];
  s.expect(kGradColumns, {sizes.batch * sizes.height * sizes.width, taps, sizes.inputs},
           "[N * Ho * Wo, kh * kw, C]");
  for (int input : {kInput, kOffset, kMask, kGradColumns}) s.output(s.input(input));
}

size_t workspace(const Problem& problem, Device device) {
  Workspace space;
  if (device == Device::kCpu) {
    CpuScratch{problem, space};
  } else {
    CudaScratch{problem, space};
  }
  return space.bytes();
}

}  // namespace

Op describe_deform_conv2d() {
  std::vector<Attr> attrs = conv::attrs();
  attrs.push_back({"offset_groups", AttrType::kInt, "G, which divides C", 1, kMaxIntAttr});
  return {
      .name = "deform_conv2d",
      .onnx_type = "OpgraftDeformConv2d",
      .doc =
          "Convolution in which each tap is a bilinear sample at its usual place plus `offset`, "
          "times `mask`. Outside the image, and at an offset that is not finite, a sample is 0. "
          "A batch has at most 2^30 pixels, and a kernel is at most 1024 high and wide.",
      .inputs = {{.name = "input",
                  .doc = "[N, C, H, W], or [N, H, W, C] with `channels_last`",
                  .image = true},
                 {.name = "offset",
                  .role = Role::kReal,
                  .doc = "[N, G * kh * kw * 2, Ho, Wo] in both layouts, dy before dx",
                  .coordinates = true},
                 {.name = "weight",
                  .doc = "[O, C / groups, kh, kw] in both layouts",
                  .packs = true},
                 {.name = "mask",
                  .role = Role::kReal,
                  .doc = "[N, G * kh * kw, Ho, Wo] in both layouts",
                  .when_absent = 1.0},
                 {.name = "bias", .role = Role::kData, .doc = "[O]", .when_absent = 0.0}},
      .outputs = {{.name = "output",
                   .doc = "[N, O, Ho, Wo], or [N, Ho, Wo, O] with `channels_last`",
                   .image = true}},
      .attrs = attrs,
      .shapes = forward_shapes,
      .workspace = workspace,
      .kernels = OPGRAFT_KERNELS(deform_conv2d),
      .precision = Precision::kNarrow,
      .max_bodies = 1,
  };
}

Op describe_deform_conv2d_backward() {
  Op op = describe_deform_conv2d();
  op.name = "deform_conv2d_backward";
  op.onnx_type = nullptr;
  op.doc =
      "From the gradient of deform_conv2d's samples to those of its input, offset and mask. "
      "Also gives the samples, for the weight's gradient.";
  op.inputs[kGradColumns] = {"grad_columns", Role::kData, "[N * Ho * Wo, kh * kw, C]"};
  op.outputs = {{"grad_input", Role::kWide, "[N, H, W, C]"},
                {"grad_offset", Role::kWide, "[N, G * kh * kw * 2, Ho, Wo]"},
                {"grad_mask", Role::kWide, "[N, G * kh * kw, Ho, Wo]"},
                {"columns", Role::kData, "[N * Ho * Wo, kh * kw, C]"}};
  op.shapes = backward_shapes;
  op.workspace = nullptr;
  op.kernels = OPGRAFT_KERNELS(deform_conv2d_backward);
  return op;
}

}  // namespace opgraft

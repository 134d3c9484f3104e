#include "ops/masked_conv2d/op.h"

namespace opgraft {
namespace {

using namespace masked;

void shapes(Shapes& s) {
  const conv::Sizes sizes = conv::check_shapes(s, kWeight);
  s.expect(kBias, {sizes.outputs}, "[O]");
  const Dims& mask = s.input(kMask);
  const bool broadcast = !mask.empty() && may_equal(mask[0], 1);
  s.expect(kMask, {broadcast ? mask[0] : sizes.batch, sizes.height, sizes.width},
           "[N or 1, output height, output width]");
  s.output(sizes.output);
}

size_t workspace(const Problem& problem, Device device) {
  Workspace space;
  if (device == Device::kCpu) {
    CpuScratch{problem, space};
  } else {
    CudaScratch{Geometry(problem), problem.data_type(), space};
  }
  return space.bytes();
}

}  // namespace

Op describe_masked_conv2d() {
  return {
      .name = "masked_conv2d",
      .onnx_type = "OpgraftMaskedConv2d",
      .doc =
          "Convolution plus bias where `mask > 0`, and exactly 0 elsewhere. The mask selects "
          "outputs; inputs are never masked. A batch has at most 2^30 pixels, and a kernel is at "
          "most 1024 high and wide.",
      .inputs = {{.name = "input",
                  .doc = "[N, C, H, W], or [N, H, W, C] with `channels_last`",
                  .image = true},
                 {"mask", Role::kMask, "[N or 1, Ho, Wo]"},
                 {.name = "weight",
                  .doc = "[O, C / groups, kh, kw] in both layouts",
                  .packs = true},
                 {.name = "bias", .role = Role::kData, .doc = "[O]", .when_absent = 0.0}},
      .outputs = {{.name = "output",
                   .doc = "[N, O, Ho, Wo], or [N, Ho, Wo, O] with `channels_last`",
                   .image = true}},
      .attrs = conv::attrs(),
      .shapes = shapes,
      .workspace = workspace,
      .kernels = OPGRAFT_KERNELS(masked_conv2d),
      .precision = Precision::kNarrow,
      .max_bodies = 1,
  };
}

}  // namespace opgraft

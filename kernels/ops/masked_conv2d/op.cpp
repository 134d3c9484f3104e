#include "ops/masked_conv2d/op.h"

namespace opgraft {
namespace {

using namespace masked;

Dim output_size(const char* axis, const Dim& size, const Dim& kernel, int64_t stride, int64_t pads,
                int64_t dilation) {
  require(may_be_at_most(1, kernel) && may_be_at_most(kernel, kMaxKernelSize), "expected a kernel ",
          axis, " from 1 to ", kMaxKernelSize, ", got ", kernel);
  const Dim padded = size + pads, reach = (kernel - 1) * dilation + 1;
  require(may_be_at_most(reach, padded), "expected the padded input's ", axis,
          " to be at least the dilated kernel's ", reach, ", got ", padded);
  require(may_be_at_most(padded, kMaxPixels), "expected the padded input's ", axis,
          " to be at most ", kMaxPixels, ", got ", padded);
  return (padded - reach) / stride + 1;
}

void shapes(Shapes& s) {
  const bool last = s.attrs.integer("channels_last");
  const Dims& x = s.input(kInput, 4, last ? "[N, H, W, C]" : "[N, C, H, W]");
  const Dims& weight = s.input(kWeight, 4, "[O, C / groups, kh, kw]");
  const Dim n = x[0], c = x[last ? 3 : 1], h = x[last ? 1 : 2], w = x[last ? 2 : 3], o = weight[0];
  const int64_t groups = s.attrs.integer("groups");
  require(may_be_positive_multiple(c, groups) && may_be_positive_multiple(o, groups),
          "expected channel counts that are positive multiples of groups = ", groups, ", got ", c,
          " in and ", o, " out");
  s.expect(kWeight, {o, c / groups, weight[2], weight[3]}, "[O, C / groups, kh, kw]");
  s.expect(kBias, {o}, "[O]");

  const HeightWidth stride = s.attrs.pair("strides"), dilation = s.attrs.pair("dilations");
  const HeightWidth before = s.attrs.pair("pads", 0), after = s.attrs.pair("pads", 1);
  const Dim ho = output_size("height", h, weight[2], stride.h, before.h + after.h, dilation.h);
  const Dim wo = output_size("width", w, weight[3], stride.w, before.w + after.w, dilation.w);
  const Dims& mask = s.input(kMask);
  const bool broadcast = !mask.empty() && may_equal(mask[0], 1);
  s.expect(kMask, {broadcast ? mask[0] : n, ho, wo}, "[N or 1, output height, output width]");

  const Dim pixels = n * max(h * w, ho * wo), depth = max(c * weight[2] * weight[3], o);
  require(may_be_at_most(pixels, kMaxPixels), "expected at most ", kMaxPixels,
          " pixels in a batch, got ", pixels);
  require(may_be_at_most(depth, kMaxPixels), "expected O and C * kh * kw to be at most ",
          kMaxPixels, ", got ", depth);
  s.output(last ? Dims{n, ho, wo, o} : Dims{n, o, ho, wo});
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

Op describe_masked_conv2d() {
  return {"masked_conv2d",
          "OpgraftMaskedConv2d",
          1,
          "Convolution plus bias where `mask > 0`, and exactly 0 elsewhere. The mask selects "
          "outputs; inputs are never masked. A batch has at most 2^30 pixels, and a kernel is at "
          "most 1024 high and wide.",
          {{"input", Role::kData, "[N, C, H, W], or [N, H, W, C] with `channels_last`"},
           {"mask", Role::kMask, "[N or 1, Ho, Wo]"},
           {"weight", Role::kData, "[O, C / groups, kh, kw] in both layouts"},
           {"bias", Role::kData, "[O]", 0.0}},
          {{"output", Role::kData, "[N, O, Ho, Wo], or [N, Ho, Wo, O] with `channels_last`"}},
          {{"strides", AttrType::kInts, "height, width", 1, kMaxIntAttr, 2},
           {"pads", AttrType::kInts, "top, left, bottom, right", 0, kMaxIntAttr, 4},
           {"dilations", AttrType::kInts, "height, width", 1, kMaxIntAttr, 2},
           {"groups", AttrType::kInt, "divides C and O", 1, kMaxIntAttr},
           {"channels_last", AttrType::kInt, "1 if channels are the last axis", 0, 1}},
          shapes,
          workspace,
          OPGRAFT_KERNELS(masked_conv2d)};
}

}  // namespace opgraft

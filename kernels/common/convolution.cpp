#include "common/convolution.h"

namespace opgraft::conv {
namespace {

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

Images images_of(const Spec& x, bool last) {
  return last ? Images(x[3], x[1], x[2], true) : Images(x[1], x[2], x[3], false);
}

}  // namespace

std::vector<Attr> attrs() {
  return {{"strides", AttrType::kInts, "height, width", 1, kMaxIntAttr, 2},
          {"pads", AttrType::kInts, "top, left, bottom, right", 0, kMaxIntAttr, 4},
          {"dilations", AttrType::kInts, "height, width", 1, kMaxIntAttr, 2},
          {"groups", AttrType::kInt, "divides C and O", 1, kMaxIntAttr},
          {"channels_last", AttrType::kInt, "1 if channels are the last axis", 0, 1}};
}

Sizes check_shapes(Shapes& s, int weight_index) {
  const bool last = s.attrs.integer("channels_last");
  const Dims& x = s.input(0, 4, last ? "[N, H, W, C]" : "[N, C, H, W]");
  const Dims& weight = s.input(weight_index, 4, "[O, C / groups, kh, kw]");
  const Dim n = x[0], c = x[last ? 3 : 1], h = x[last ? 1 : 2], w = x[last ? 2 : 3], o = weight[0];
  const int64_t groups = s.attrs.integer("groups");
  require(may_be_positive_multiple(c, groups) && may_be_positive_multiple(o, groups),
          "expected channel counts that are positive multiples of groups = ", groups, ", got ", c,
          " in and ", o, " out");
  s.expect(weight_index, {o, c / groups, weight[2], weight[3]}, "[O, C / groups, kh, kw]");

  const HeightWidth stride = s.attrs.pair("strides"), dilation = s.attrs.pair("dilations");
  const HeightWidth before = s.attrs.pair("pads", 0), after = s.attrs.pair("pads", 1);
  const Dim ho = output_size("height", h, weight[2], stride.h, before.h + after.h, dilation.h);
  const Dim wo = output_size("width", w, weight[3], stride.w, before.w + after.w, dilation.w);
  const Dim pixels = n * max(h * w, ho * wo), depth = max(c * weight[2] * weight[3], o);
  require(may_be_at_most(pixels, kMaxPixels), "expected at most ", kMaxPixels,
          " pixels in a batch, got ", pixels);
  require(may_be_at_most(depth, kMaxPixels), "expected O and C * kh * kw to be at most ",
          kMaxPixels, ", got ", depth);
  return {n, c, o, ho, wo, last ? Dims{n, ho, wo, o} : Dims{n, o, ho, wo}};
}

Geometry::Geometry(const Problem& problem, const Spec& weight, HeightWidth output_size)
    : in(images_of(problem.in[0], problem.attrs.integer("channels_last"))),
      out(weight[0], output_size.h, output_size.w, problem.attrs.integer("channels_last")),
      batch(problem.in[0][0]),
      groups(static_cast<int>(problem.attrs.integer("groups"))),
      group_inputs(static_cast<int>(weight[1])),
      group_outputs(static_cast<int>(ceil_div(weight[0], groups))) {
  const HeightWidth stride = problem.attrs.pair("strides"), pad = problem.attrs.pair("pads");
  const HeightWidth dilation = problem.attrs.pair("dilations");
  y = {int(weight[2]), int(stride.h), int(pad.h), int(dilation.h)};
  x = {int(weight[3]), int(stride.w), int(pad.w), int(dilation.w)};
}

}  // namespace opgraft::conv

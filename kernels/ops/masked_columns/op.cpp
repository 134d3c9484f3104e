#include "ops/masked_columns/op.h"

namespace opgraft {
namespace {

using namespace columns;

constexpr double kMaxKernelSize = 1024;

Dim position_count(Shapes& s) {
  const Dim count = s.input(kRows, 1, "[K]")[0];
  s.expect(kCols, {count}, "[K]");
  require(may_be_at_most(count, INT32_MAX), "expected at most ", INT32_MAX, " positions, got ",
          count);
  return count;
}

void im2col_shapes(Shapes& s) {
  const Dims& x = s.input(kSource, 4, "[1, C, H, W]");
  s.expect(kSource, {1, x[1], x[2], x[3]}, "[1, C, H, W]");
  const HeightWidth kernel = s.attrs.pair("kernel_shape");
  s.output({x[1] * (kernel.h * kernel.w), position_count(s)});
}

void col2im_shapes(Shapes& s) {
  const Dim channels = s.input(kSource, 2, "[C, K]")[0];
  s.expect(kSource, {channels, position_count(s)}, "[C, K]");
  const Dims& grid = s.input(kGrid, 2, "[H, W]");
  s.output({1, channels, grid[0], grid[1]});
}

size_t col2im_workspace(const Problem& problem, Device) {
  Workspace space;
  space.take<int32_t>(problem.out[0].count(2));
  return space.bytes();
}

}  // namespace

Op describe_masked_im2col() {
  return {
      .name = "masked_im2col",
      .onnx_type = "OpgraftMaskedIm2col",
      .doc =
          "Gathers the patch of each listed output position of a stride-1 convolution: "
          "`columns[(c * kh + i) * kw + j, q] = input[0, c, rows[q] - pad_h + i, cols[q] - pad_w + "
          "j]`, "
          "and 0 in the padding. A position outside that convolution's output is an error in the "
          "CPU kernel, and gives zeros on CUDA and in the body.",
      .inputs = {{"input", Role::kData, "[1, C, H, W]"},
                 {"rows", Role::kIndex, "[K]"},
                 {"cols", Role::kIndex, "[K]"}},
      .outputs = {{"columns", Role::kData, "[C * kh * kw, K]"}},
      .attrs = {{"kernel_shape", AttrType::kInts, "height, width", 1, kMaxKernelSize, 2},
                {"padding", AttrType::kInts, "height, width", 0, kMaxIntAttr, 2}},
      .shapes = im2col_shapes,
      .kernels = OPGRAFT_KERNELS(masked_im2col),
      .max_bodies = 1,
  };
}

Op describe_masked_col2im() {
  return {
      .name = "masked_col2im",
      .onnx_type = "OpgraftMaskedCol2im",
      .doc =
          "Places columns in an image of zeros: `output[0, c, rows[q], cols[q]] = columns[c, q]`. "
          "Of repeated positions the kernels keep the last, and the body any one. A position "
          "outside the image is an error in the CPU kernel, and is skipped on CUDA and in the "
          "body.",
      .inputs = {{"columns", Role::kData, "[C, K]"},
                 {"rows", Role::kIndex, "[K]"},
                 {"cols", Role::kIndex, "[K]"},
                 {"grid", Role::kMask,
                  "[H, W]; only its shape is read, so that the size can be dynamic"}},
      .outputs = {{"output", Role::kData, "[1, C, H, W]"}},
      .shapes = col2im_shapes,
      .workspace = col2im_workspace,
      .kernels = OPGRAFT_KERNELS(masked_col2im),
      .max_bodies = 1,
  };
}

}  // namespace opgraft

#include "ops/tin_shift/op.h"

namespace opgraft {
namespace {

void shapes(Shapes& s) {
  const Dims& x = s.input(tin::kInput, 4, "[N, T, C, HW]");
  const Dim groups = s.input(tin::kShift, 2, "[N, G]")[1];
  s.expect(tin::kShift, {x[0], groups}, "[N, G]");
  require(may_be_positive_multiple(x[2], groups), "expected the channel count to be a positive ",
          "multiple of shift's ", groups, " groups, got ", x[2]);
  const Dim runs = x[0] * x[1] * groups;
  require(may_be_at_most(runs, INT32_MAX), "expected N * T * G to be below 2^31, got ", runs);
  s.output(x);
}

}  // namespace

Op describe_tin_shift() {
  return {
      .name = "tin_shift",
      .onnx_type = "OpgraftTinShift",
      .doc =
          "Moves each group of channels along time: `output[n, t, c] = input[n, t - shift[n, g], "
          "c]` "
          "with `g = c // (C / G)`, and 0 where that frame is outside the clip. N * T * G is below "
          "2^31.",
      .inputs = {{"input", Role::kData, "[N, T, C, HW]"},
                 {"shift", Role::kIndex, "[N, G]; G divides C; positive moves content later"}},
      .outputs = {{"output", Role::kData, "[N, T, C, HW]"}},
      .shapes = shapes,
      .kernels = OPGRAFT_KERNELS(tin_shift),
      .max_bodies = 1,
  };
}

}  // namespace opgraft

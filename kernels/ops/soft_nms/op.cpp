#include "ops/soft_nms/op.h"

namespace opgraft {
namespace {

using namespace soft;

constexpr int64_t kMaxBoxes = 1 << 20;

void shapes(Shapes& s) {
  const Dim count = s.input(kBoxes, 2, "[N, 4]")[0];
  s.expect(kBoxes, {count, 4}, "[N, 4]");
  s.expect(kScores, {count}, "[N]");
  require(may_be_at_most(count, kMaxBoxes), "expected at most ", kMaxBoxes, " boxes, got ", count);
  require(s.attrs.integer("method") != kGaussian || s.attrs.real("sigma") > 0,
          "expected a positive sigma, got ", s.attrs.real("sigma"));
  s.output({count});
  s.output({count});
}

size_t workspace(const Problem& problem, Device) {
  Workspace space;
  space.take<Candidate<double>>(problem.in[kBoxes][0]);
  return space.bytes();
}

}  // namespace

Op describe_soft_nms() {
  return {
      .name = "soft_nms",
      .doc =
          "Takes the best box that is left, lowers the others' scores by their overlap with it, "
          "and "
          "drops those below `min_score`, until none is left. Ties go to the lower index, and a "
          "box whose score is NaN is dropped.",
      .inputs = {{"boxes", Role::kData, "[N, 4], as (x1, y1, x2, y2)"},
                 {"scores", Role::kReal, "[N]"}},
      .outputs = {{"indices", Role::kLong, "[N], in the order taken, and then -1"},
                  {"decayed", Role::kWide, "[N], their scores when taken, and then 0"}},
      .attrs = {{"iou_threshold", AttrType::kFloat, "the least overlap that naive and linear see",
                 0},
                {"sigma", AttrType::kFloat, "gaussian multiplies by exp(-IoU^2 / sigma)"},
                {"min_score", AttrType::kFloat, "a box is dropped once it is below this"},
                {.name = "method",
                 .doc = "multiplies a score by 0, by 1 - IoU, or by a Gaussian",
                 .choices = {"naive", "linear", "gaussian"}},
                {"offset", AttrType::kInt, "added to each side's length", 0, 1}},
      .shapes = shapes,
      .workspace = workspace,
      .kernels = OPGRAFT_KERNELS(soft_nms),
  };
}

}  // namespace opgraft

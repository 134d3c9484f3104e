#include "op.h"

namespace opgraft {
namespace {

using namespace bev;

// Gives the output's shape.
Dims check_points(Shapes& s) {
  const Dims& depth = s.input(kDepth, 5, "[B, N, D, H, W]");
  const Dim channels = s.input(kFeat, 5, "[B, N, H, W, C]")[4];
  s.expect(kFeat, {depth[0], depth[1], depth[3], depth[4], channels}, "[B, N, H, W, C]");
  const Dim points = s.input(kRanksDepth, 1, "[P]")[0];
  require(may_be_at_most(points, INT32_MAX), "expected fewer than 2^31 points, got ", points);
  for (int input : {kRanksFeat, kRanksBev}) s.expect(input, {points}, "[P]");
  Dims shape = {depth[0]};
  for (double size : s.attrs.list("grid")) shape.push_back(static_cast<int64_t>(size));
  shape.push_back(channels);
  return shape;
}

void forward_shapes(Shapes& s) {
  s.output(check_points(s));
  s.expect(kLengths, s.input(kStarts, 1, "[K]"), "[K]");
}

void backward_shapes(Shapes& s) {
  s.expect(kGrad, check_points(s), "[B, Z, Y, X, C]");
  s.output(s.input(kDepth));
  s.output(s.input(kFeat));
}

size_t backward_workspace(const Problem& problem, Device device) {
  if (device == Device::kCuda) return 0;
  Workspace space;
  Sorted{problem, space};
  return space.bytes();
}

}  // namespace

Op describe_bev_pool() {
  return {
      .name = "bev_pool",
      .onnx_type = "BevPool",
      .doc =
          "Sums depth times feature over the points of each cell. A rank that is out of range, or "
          "intervals that are not the runs of the sorted ranks_bev, are an error on the CPU. On "
          "CUDA, what lies out of range is skipped.",
      .inputs = {{"depth", Role::kReal, "[B, N, D, H, W]"},
                 {"feat", Role::kData, "[B, N, H, W, C]"},
                 {"ranks_depth", Role::kIndex, "[P], into the flattened depth"},
                 {"ranks_feat", Role::kIndex, "[P], into the rows of feat"},
                 {"ranks_bev", Role::kIndex, "[P], into the rows of the output, sorted"},
                 {"interval_starts", Role::kIndex, "[K], where each run of equal cells starts"},
                 {"interval_lengths", Role::kIndex, "[K]"}},
      .outputs = {{"output", Role::kData, "[B, Z, Y, X, C]"}},
      .attrs = {{.name = "grid", .type = AttrType::kInts, .doc = "Z, Y, X", .min = 1, .length = 3}},
      .shapes = forward_shapes,
      .kernels = OPGRAFT_KERNELS(bev_pool),
      .rows = Rows::kMixed,  // ranks count across the batch
  };
}

Op describe_bev_pool_backward() {
  Op op = describe_bev_pool();
  op.name = "bev_pool_backward";
  op.onnx_type = nullptr;
  op.doc = "The gradients of bev_pool.";
  op.inputs.resize(kGrad);
  op.inputs.push_back({"grad_output", Role::kData, "[B, Z, Y, X, C]"});
  op.outputs = {{"grad_depth", Role::kWide, "like depth"}, {"grad_feat", Role::kWide, "like feat"}};
  op.shapes = backward_shapes;
  op.workspace = backward_workspace;
  op.kernels = OPGRAFT_KERNELS(bev_pool_backward);
  return op;
}

}  // namespace opgraft

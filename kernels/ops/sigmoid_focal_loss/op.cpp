#include "ops/sigmoid_focal_loss/op.h"

namespace opgraft {
namespace {

using namespace focal;

constexpr double kLargestGamma = 1e30;

void forward_shapes(Shapes& s) {
  const Dims& input = s.input(kInput, 2, "[N, C]");
  s.expect(kTarget, {input[0]}, "[N]");
  s.expect(kWeight, {input[1]}, "[C]");
  s.output(input);
}

void backward_shapes(Shapes& s) {
  forward_shapes(s);
  s.expect(kGradOutput, s.input(kInput), "[N, C]");
}

}  // namespace

Op describe_sigmoid_focal_loss() {
  return {
      .name = "sigmoid_focal_loss",
      .doc =
          "With `p = sigmoid(input)`, gives `-alpha * (1 - p)^gamma * log(p)` in the target's "
          "column and `-(1 - alpha) * p^gamma * log(1 - p)` in the others, times the target's "
          "weight. A target above C is an error on the CPU, and gives a row of NaN on CUDA.",
      .inputs = {{"input", Role::kData, "[N, C] logits"},
                 {"target", Role::kIndex, "[N]; C or a negative number is the background"},
                 {"weight", Role::kReal, "[C]; a background row has the weight 1", 1}},
      .outputs = {{"loss", Role::kWide, "[N, C]"}},
      .attrs = {{"gamma", AttrType::kFloat, "how much easy elements are played down", 0,
                 kLargestGamma},
                {"alpha", AttrType::kFloat, "the share of the target's column", 0, 1}},
      .shapes = forward_shapes,
      .kernels = OPGRAFT_KERNELS(sigmoid_focal_loss),
  };
}

Op describe_sigmoid_focal_loss_backward() {
  Op op = describe_sigmoid_focal_loss();
  op.name = "sigmoid_focal_loss_backward";
  op.doc = "The gradient of sigmoid_focal_loss.";
  op.inputs.push_back({"grad_output", Role::kWide, "[N, C]", 1});
  op.outputs = {{"grad_input", Role::kData, "[N, C]"}};
  op.shapes = backward_shapes;
  op.kernels = OPGRAFT_KERNELS(sigmoid_focal_loss_backward);
  return op;
}

}  // namespace opgraft

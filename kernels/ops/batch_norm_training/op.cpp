#include "ops/batch_norm_training/op.h"

namespace opgraft {
namespace {

using namespace training;

void moments_shapes(Shapes& s) {
  for (int i = kMeanOut; i <= kUnbiasedOut; ++i) s.output(norm::channel_shape(s));
}

void check_backward(Shapes& s) {
  for (int i = kGradOutput; i < static_cast<int>(s.inputs().size()); ++i) {
    if (i == kGradOutput || i == kResidual) {
      s.expect(i, s.input(kInput), "input.shape");
    } else {
      norm::expect_channel_shape(s, i);
    }
  }
}

void sums_shapes(Shapes& s) {
  check_backward(s);
  s.output(s.input(kMean));
  s.output(s.input(kMean));
}

void data_shapes(Shapes& s) {
  check_backward(s);
  s.output(s.input(kInput));
  s.output(s.has(kResidual) ? s.input(kInput) : Dims{0});
}

// Moments are the larger kind of partial result. On CUDA, alignment decides the width at launch.
size_t sum_workspace(const Problem& problem, Device device) {
  const Geometry g(problem);
  Workspace space;
  if (device == Device::kCpu) {
    space.take<Moments<double>>(cpu_split(g).partials());
  } else {
    const int width = static_cast<int>(16 / size_of(problem.data_type()));
    space.take<Moments<float>>(
        std::max(cuda_split(g, 1).partials(), cuda_split(g, width).partials()));
  }
  return space.bytes();
}

Op backward_op() {
  Op op = {};
  op.inputs = {{"input", Role::kData, "as for batch_norm"},
               {"grad_output", Role::kData, "like input"},
               {"mean", Role::kWide, "as for batch_norm"},
               {"invstd", Role::kWide, "like mean"},
               {"weight", Role::kReal, "like mean", 1.0},
               {"bias", Role::kReal, "like mean; read only for the activation", 0.0},
               {"residual", Role::kData, "like input; needed only for the activation", 0.0}};
  op.attrs = {norm::per_activation_attr(), norm::channels_last_attr(), activation_attr()};
  return op;
}

}  // namespace

Op describe_batch_norm_moments() {
  return {
      .name = "batch_norm_moments",
      .doc = "The statistics of each channel. Those of no elements are 0.",
      .inputs = {{"input", Role::kData, "as for batch_norm"}},
      .outputs = {{"mean", Role::kWide, "as for batch_norm"},
                  {"var", Role::kWide, "biased"},
                  {"invstd", Role::kWide, "1 / sqrt(var + eps)"},
                  {"unbiased_var", Role::kWide, "var * M / (M - 1), or var where M is at most 1"}},
      .attrs = {norm::eps_attr(), norm::per_activation_attr(), norm::channels_last_attr()},
      .shapes = moments_shapes,
      .workspace = sum_workspace,
      .kernels = OPGRAFT_KERNELS(batch_norm_moments),
  };
}

Op describe_batch_norm_backward_sums() {
  Op op = backward_op();
  op.name = "batch_norm_backward_sums";
  op.doc = "The gradients of batch norm's weight and bias.";
  op.outputs = {{"grad_weight", Role::kWide, "like mean"}, {"grad_bias", Role::kWide, "like mean"}};
  op.shapes = sums_shapes;
  op.workspace = sum_workspace;
  op.kernels = OPGRAFT_KERNELS(batch_norm_backward_sums);
  return op;
}

Op describe_batch_norm_backward_data() {
  Op op = backward_op();
  op.name = "batch_norm_backward_data";
  op.doc =
      "The gradients of batch norm's input and residual. Without the sums, statistics are frozen.";
  op.inputs.push_back({"grad_weight", Role::kWide, "like mean", 0.0});
  op.inputs.push_back({"grad_bias", Role::kWide, "like mean", 0.0});
  op.outputs = {{"grad_input", Role::kData, "like input"},
                {"grad_residual", Role::kData, "like input, or empty without a residual"}};
  op.shapes = data_shapes;
  op.workspace = norm::cpu_map_workspace<5>;
  op.kernels = OPGRAFT_KERNELS(batch_norm_backward_data);
  return op;
}

}  // namespace opgraft

#include "ops/batch_norm/op.h"

#include <cfloat>

namespace opgraft {
namespace {

using namespace norm;

void shapes(Shapes& s) {
  const Dims& x = s.input(kInput);
  require(x.size() >= 2, "expected input of shape [N, C, ...], got ", x);
  const int first = first_parameter(s.inputs().size());
  if (first > kResidual) s.expect(kResidual, x, "input.shape");
  for (int i = first; i < first + kParameterCount; ++i) {
    if (s.attrs.integer("per_activation")) {
      s.expect(i, {x.begin() + 1, x.end()}, "input.shape[1:]");
    } else {
      s.expect(i, {s.attrs.integer("channels_last") ? x.back() : x[1]}, "[C]");
    }
  }
  s.output(x);
}

size_t workspace(const Problem& problem, Device device) {
  const int64_t period = device == Device::kCpu ? cpu_period(Geometry(problem)) : 0;
  Workspace space;
  space.take<char>(3 * period * size_of(wide(problem.data_type())));
  return period ? space.bytes() : 0;
}

}  // namespace

Op describe_batch_norm() {
  return {"batch_norm",
          "OpgraftBatchNorm",
          1,
          "Normalises by given statistics: "
          "`output = activation((input - mean) / sqrt(var + eps) * weight + bias)`. "
          "A negative `var + eps` gives NaN.",
          {{"input", Role::kData, "[N, C, ...], or [N, ..., C] with `channels_last`"},
           {"mean", Role::kReal, "[C], or input.shape[1:] with `per_activation`"},
           {"var", Role::kReal, "like mean"},
           {"weight", Role::kReal, "like mean", 1.0},
           {"bias", Role::kReal, "like mean", 0.0}},
          {{"output", Role::kData, "like input"}},
          {{"eps", AttrType::kFloat, "added to the variance", 0, FLT_MAX},
           {"per_activation", AttrType::kInt, "1 for statistics of each element of a sample", 0, 1},
           {"channels_last", AttrType::kInt, "1 if channels are the last axis", 0, 1},
           kActivationAttr},
          shapes,
          workspace,
          OPGRAFT_KERNELS(batch_norm),
          Prefer::kBodyWhenFusable};
}

Op describe_batch_norm_add() {
  Op op = describe_batch_norm();
  op.name = "batch_norm_add";
  op.onnx_type = "OpgraftBatchNormAdd";
  op.doc = "`OpgraftBatchNorm` with a residual, which is added before the activation.";
  op.inputs.insert(op.inputs.begin() + kResidual, {"residual", Role::kData, "like input"});
  return op;
}

}  // namespace opgraft

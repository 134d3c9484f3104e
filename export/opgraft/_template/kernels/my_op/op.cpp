// The descriptor: all that PyTorch, ONNX Runtime and TensorRT are told of the operator.
#include "op.h"

namespace opgraft {
namespace {

// It checks the inputs' shapes and gives the outputs'. Some sizes may not be known yet.
void shapes(Shapes& s) {
  s.expect(kGate, s.input(kInput), "input.shape");
  s.output(s.input(kInput));
}

}  // namespace

Op describe_my_op() {
  return {
      .name = "my_op",
      .onnx_type = "MyOp",
      .doc = "`output = input * sigmoid(sharpness * gate)`",
      .inputs = {{.name = "input", .role = Role::kData, .doc = "any shape"},
                 {.name = "gate", .role = Role::kData, .doc = "like input"}},
      .outputs = {{.name = "output", .role = Role::kData, .doc = "like input"}},
      .attrs = {{.name = "sharpness", .type = AttrType::kFloat, .min = 0, .default_value = 1}},
      .shapes = shapes,
      .kernels = OPGRAFT_KERNELS(my_op_forward),
  };
}

}  // namespace opgraft

// A kernel runs on call.stream, and never allocates or waits. Without this file, a GPU runs the
// reference.
#include "common/cuda/device.cuh"
#include "op.h"

namespace opgraft::cuda {
namespace {

template <class T>
__global__ void apply_gate(const T* input, const T* gate, T* output, int64_t count,
                           float sharpness) {
  const int64_t i = global_thread();
  if (i >= count) return;
  output[i] = from_float<T>(to_float(input[i]) / (1 + expf(-sharpness * to_float(gate[i]))));
}

}  // namespace

void my_op_forward(const Call& call) {
  const int64_t count = call.problem.out[0].count();
  const auto sharpness = static_cast<float>(call.problem.attrs.real("sharpness"));
  with_gpu_type(call.problem.data_type(), [&](auto type) {
    using T = decltype(type);
    // That many blocks of kThreads threads, with no shared memory.
    launch(call, apply_gate<T>, ceil_div(count, kThreads), 0, call.in<T>(kInput), call.in<T>(kGate),
           call.out<T>(0), count, sharpness);
  });
}

}  // namespace opgraft::cuda

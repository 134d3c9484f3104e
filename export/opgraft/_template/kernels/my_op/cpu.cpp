// This file is compiled once for each instruction set. Without it, the CPU runs the reference.
#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"
#include "op.h"

namespace opgraft::OPGRAFT_ISA {

void my_op_forward(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&](auto type) {
    using T = decltype(type);
    const T *input = call.in<T>(kInput), *gate = call.in<T>(kGate);
    T* output = call.out<T>(0);
    const auto sharpness = static_cast<Wide<T>>(call.problem.attrs.real("sharpness"));
    // Each thread takes a range, and walks it a vector at a time. 16-bit types load as float.
    parallel_ranges(call, call.problem.out[0].count(), sizeof(T), [&](int64_t first, int64_t last) {
      for_each_vector<T>(first, last, [&](int64_t i, auto lanes) {
        const Vec<T> closed = exponential(-sharpness * load(gate + i, lanes));
        store(output + i, load(input + i, lanes) / (1 + closed), lanes);
      });
    });
  });
}

}  // namespace opgraft::OPGRAFT_ISA

// The C library's copy and fill are already the fastest vector code for each processor.
#include <cstring>

#include "common/cpu/parallel.h"
#include "ops/tin_shift/op.h"

namespace opgraft::OPGRAFT_ISA {

void tin_shift(const Call& call) {
  const tin::Geometry g(call.problem);
  const Integers shifts(call, tin::kShift);
  const char* x = call.in<char>(tin::kInput);
  char* y = call.out<char>(0);
  parallel_rows(call, g.runs, g.run_bytes, 1, [&](int64_t run, int64_t first, int64_t last) {
    const int64_t frame = run / g.groups;
    const int64_t shift = shifts[frame / g.frames * g.groups + run % g.groups];
    char* to = y + run * g.run_bytes + first;
    if (tin::inside(frame % g.frames, shift, g.frames)) {
      std::memcpy(to, x + (run - shift * g.groups) * g.run_bytes + first, last - first);
    } else {
      std::memset(to, 0, last - first);
    }
  });
}

}  // namespace opgraft::OPGRAFT_ISA

// One pass lowers the scores, closes the gaps that dropped boxes leave, and finds the next best.
#include "common/cpu/simd.h"
#include "ops/soft_nms/op.h"

namespace opgraft::OPGRAFT_ISA {
namespace {

using namespace soft;

template <class T>
void suppress(const Call& call) {
  using Real = Wide<T>;
  const Rule<Real> rule(call.problem.attrs);
  const Reals<T> scores(call, kScores);
  const int count = static_cast<int>(call.problem.in[kBoxes][0]);
  Candidate<Real>* candidates = Workspace(call.workspace).take<Candidate<Real>>(count);
  int left = 0, best = 0;
  const auto keep = [&](const Candidate<Real>& box) {
    candidates[left] = box;
    if (box.score > candidates[best].score) best = left;
    ++left;
  };
  for (int i = 0; i < count; ++i) {
    const T* at = call.in<T>(kBoxes) + 4 * i;
    const Real score = read(scores, i);
    if (score == score)
      keep({to_wide(at[0]), to_wide(at[1]), to_wide(at[2]), to_wide(at[3]), score, i});
  }

  int64_t* indices = call.out<int64_t>(kIndices);
  Real* decayed = call.out<Real>(kDecayed);
  std::fill_n(indices, count, -1);
  std::fill_n(decayed, count, 0);
  while (left) {
    const Candidate<Real> taken = candidates[best];
    *indices++ = taken.index, *decayed++ = taken.score;
    const int before = left;
    left = best = 0;
    for (int i = 0; i < before; ++i) {
      Candidate<Real> box = candidates[i];
      if (box.index != taken.index && rule.lower(box, taken)) keep(box);
    }
  }
}

}  // namespace

void soft_nms(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&](auto type) { suppress<decltype(type)>(call); });
}

}  // namespace opgraft::OPGRAFT_ISA

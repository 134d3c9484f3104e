// Each thread of one block has every 256th box, and the block agrees on the best after each pass.
#include "common/cuda/device.cuh"
#include "ops/soft_nms/op.h"

namespace opgraft::cuda {
namespace {

using namespace soft;

struct Best {
  OPGRAFT_DEVICE void consider(float other_score, int other) {
    const bool better = index < 0 || other_score > score || (other_score == score && other < index);
    if (other >= 0 && better) score = other_score, index = other;
  }

  float score;
  int index;  // -1 for no box
};

using Winners = Best[kWarps];

OPGRAFT_DEVICE Best best_of_block(Best best) {
#pragma unroll
  for (int step = kWarpSize / 2; step > 0; step /= 2) {
    const float score = __shfl_xor_sync(kAllLanes, best.score, step);
    best.consider(score, __shfl_xor_sync(kAllLanes, best.index, step));
  }
  Winners& winners = shared<Winners>();
  __syncthreads();
  if (threadIdx.x % kWarpSize == 0) winners[threadIdx.x / kWarpSize] = best;
  __syncthreads();
#pragma unroll
  for (int w = 0; w < kWarps; ++w) best.consider(winners[w].score, winners[w].index);
  return best;
}

template <class T>
OPGRAFT_DEVICE Candidate<float> candidate(const T* boxes, int i, float score) {
  const T* at = boxes + 4 * i;
  return {to_float(at[0]), to_float(at[1]), to_float(at[2]), to_float(at[3]), score, i};
}

// `standing` has each box's score, and NaN once it is gone.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    suppress_softly(Rule<float> rule, const T* boxes, Reals<T> scores, int count, float* standing,
                    int64_t* indices, float* decayed) {
  Best mine = {0, -1};
  for (int i = threadIdx.x; i < count; i += kThreads) {
    const float score = standing[i] = read(scores, i);
    if (score == score) mine.consider(score, i);
  }
  int kept = 0;
  for (Best best = best_of_block(mine); best.index >= 0; best = best_of_block(mine), ++kept) {
    if (threadIdx.x == 0) indices[kept] = best.index, decayed[kept] = best.score;
    const Candidate<float> taken = candidate(boxes, best.index, best.score);
    mine = {0, -1};
    for (int i = threadIdx.x; i < count; i += kThreads) {
      const float score = standing[i];
      if (score != score) continue;
      Candidate<float> box = candidate(boxes, i, score);
      const bool stays = i != taken.index && rule.lower(box, taken);
      standing[i] = stays ? box.score : NAN;
      if (stays) mine.consider(box.score, i);
    }
  }
  for (int i = kept + threadIdx.x; i < count; i += kThreads) indices[i] = -1, decayed[i] = 0;
}

template <class T>
void suppress(const Call& call) {
  const int count = static_cast<int>(call.problem.in[kBoxes][0]);
  launch(call, suppress_softly<T>, 1, sizeof(Winners), Rule<float>(call.problem.attrs),
         call.in<T>(kBoxes), Reals<T>(call, kScores), count,
         Workspace(call.workspace).take<float>(count), call.out<int64_t>(kIndices),
         call.out<float>(kDecayed));
}

}  // namespace

void soft_nms(const Call& call) {
  with_gpu_type(call.problem.data_type(), [&](auto type) { suppress<decltype(type)>(call); });
}

}  // namespace opgraft::cuda

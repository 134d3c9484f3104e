// The steps of greedy suppression that one block takes together, with a box in each thread.
#pragma once

#include "common/cuda/boxes.cuh"
#include "ops/nms/op.h"

namespace opgraft::cuda {

using nms::Entry, nms::kWordBits;
static_assert(kWordBits == kWarpSize);

// Keys rise as scores fall, and then with the index, so no two are equal. None is 0.
OPGRAFT_DEVICE uint64_t key_of(float score, int index) {
  const uint32_t bits = __float_as_uint(score + 0.f);  // -0 ties with 0
  return uint64_t{bits >> 31 ? bits : bits ^ 0x7fffffff} << 32 | index;
}

OPGRAFT_DEVICE float score_of(uint64_t key) {
  const uint32_t falling = key >> 32;
  return __uint_as_float(falling >> 31 ? falling : falling ^ 0x7fffffff);
}

// A bitonic sort in shared memory, between barriers. `size` is a power of two.
OPGRAFT_DEVICE void sort_in_block(uint64_t* keys, int size) {
  for (int run = 2; run <= size; run *= 2) {
    for (int gap = run / 2; gap > 0; gap /= 2) {
      __syncthreads();
      for (int pair = threadIdx.x; pair < size / 2; pair += kThreads) {
        const int low = 2 * pair - (pair & (gap - 1));
        const uint64_t a = keys[low], b = keys[low + gap];
        if ((a > b) == ((low & run) == 0)) keys[low] = b, keys[low + gap] = a;
      }
    }
  }
  __syncthreads();
}

// A bit for each of up to 32 earlier entries that overlaps `own`.
template <class Box>
OPGRAFT_DEVICE uint32_t overlaps_with(const Entry<Box>& own, const Entry<Box>* earlier, int count,
                                      float threshold) {
  uint32_t bits = 0;
#pragma unroll(Box::kCostly ? 1 : 4)
  for (int i = 0; i < min(count, int{kWordBits}); ++i) {
    const Entry<Box> other = earlier[i];
    if ((other.label == own.label) & other.box.may_touch(own.box))
      bits |= uint32_t{other.box.iou(own.box) > threshold} << i;
  }
  return bits;
}

using Guesses = uint32_t[2][kWarps];

// Gives a bit for each of the block's boxes that is kept. A box is kept if no kept box before it
// overlaps it. Applying that rule to all at once settles at least one more box each time, and as
// chains of overlaps are short, it stands still after a few rounds.
OPGRAFT_DEVICE void choose(uint32_t (&kept)[kWarps], bool alive, const uint32_t (&overlaps)[kWarps],
                           Guesses& guesses) {
  for (int round = 0;; ++round) {
    uint32_t blocking = 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) blocking |= overlaps[w] & kept[w];
    const uint32_t votes = __ballot_sync(kAllLanes, alive && !blocking);
    uint32_t* guess = guesses[round % 2];
    if (threadIdx.x % kWarpSize == 0) guess[threadIdx.x / kWarpSize] = votes;
    __syncthreads();
    bool changed = false;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) changed |= kept[w] != guess[w], kept[w] = guess[w];
    if (!changed) return;
  }
}

struct KeptPlace {
  uint32_t word;  // this warp's bits
  int slot;       // where this thread's box goes, if it is kept
};

// Adds the boxes that `choose` kept to `count`.
OPGRAFT_DEVICE KeptPlace count_kept(const uint32_t (&kept)[kWarps], int& count) {
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  KeptPlace place = {};
#pragma unroll
  for (int w = 0; w < kWarps; ++w) {
    if (w == warp) place = {kept[w], count + __popc(kept[w] & ((1u << lane) - 1))};
    count += __popc(kept[w]);
  }
  return place;
}

}  // namespace opgraft::cuda

// `collect` reads the scores and lists the candidates' keys, in any order. With a top_k, `narrow`
// takes each pool's best. Then one block for each image suppresses. It finds and sorts only the
// next chunk of keys, so no launch depends on how many candidates there could be.
//
// Where more than a chunk may be kept, comparing with the kept boxes is too much for one block. It
// then takes a turn for each chunk of slots, and between turns `screen` does that on many blocks.
#include "ops/multiclass_nms/op.h"
#include "ops/nms/greedy.cuh"

namespace opgraft::cuda {
namespace multiclass_nms_kernels {

using namespace multiclass;

constexpr int kScoresInFlight = 4;  // for each thread of `collect`
constexpr int kMostTurns = 32;      // the last one takes all the candidates that are left
constexpr int kDigitBits = 8;
constexpr uint64_t kLastKey = ~uint64_t{0};
static_assert(kThreads == 1 << kDigitBits);

// The places in a list that the lanes with `wanted` may fill. The whole warp calls it.
OPGRAFT_DEVICE int reserve(int* count, bool wanted) {
  const uint32_t lanes = __ballot_sync(kAllLanes, wanted), lane = threadIdx.x % kWarpSize;
  if (!lanes) return 0;
  const int first = lane == 0 ? atomicAdd(count, __popc(lanes)) : 0;
  return __shfl_sync(kAllLanes, first, 0) + __popc(lanes & ((1u << lane) - 1));
}

template <class T>
struct Lists {
  // The whole warp calls it.
  OPGRAFT_DEVICE void add_finalist(int64_t image, bool wanted, float score, int index) const {
    if (wanted && factors.data) score *= read(factors, image * s.boxes + classes(index).quotient);
    wanted &= score == score;
    const int place = reserve(counts + image, wanted);
    if (wanted) finalists[image * s.finalists() + place] = key_of(score, index);
  }

  OPGRAFT_DEVICE int* pool_size(int64_t image, int pool) const {
    return counts + s.batch + image * s.pools() + pool;
  }

  OPGRAFT_DEVICE uint64_t* pool_keys(int64_t image, int pool) const {
    const int first = s.per_class ? pool * s.boxes : level_span(s, starts, pool).first * s.classes;
    return pooled + image * s.candidates() + first;
  }

  Settings s;
  Divider32 classes;
  Reals<T> factors;
  Integers starts;
  int* counts;
  uint64_t *pooled, *finalists;
};

// The whole warp calls it. Its candidates are neighbours, so nearly always they have one level.
template <class T>
OPGRAFT_DEVICE void add_to_pool(const Lists<T>& lists, int64_t image, bool wanted, float score,
                                int index) {
  const auto [box, label] = lists.classes(index);
  if (lists.s.per_class) {
    if (!wanted) return;
    lists.pool_keys(image, label)[atomicAdd(lists.pool_size(image, label), 1)] =
        key_of(score, index);
    return;
  }
  for (int level = 0; __ballot_sync(kAllLanes, wanted); ++level) {
    const bool here = wanted && box < level_span(lists.s, lists.starts, level).last;
    const int place = reserve(lists.pool_size(image, level), here);
    if (here) lists.pool_keys(image, level)[place] = key_of(score, index);
    wanted &= !here;
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    collect(Lists<T> lists, Reals<T> scores, float threshold, int blocks_per_image) {
  const int64_t image = blockIdx.x / blocks_per_image, total = lists.s.candidates();
  const int first = blockIdx.x % blocks_per_image * kThreads * kScoresInFlight + threadIdx.x;
  float score[kScoresInFlight];
#pragma unroll
  for (int i = 0; i < kScoresInFlight; ++i) {
    const int index = first + i * kThreads;
    score[i] = index < total ? read(scores, image * total + index) : NAN;
  }
#pragma unroll
  for (int i = 0; i < kScoresInFlight; ++i) {
    const bool wanted = score[i] > threshold;
    if (!__ballot_sync(kAllLanes, wanted)) continue;
    if (lists.s.top_k > 0) {
      add_to_pool(lists, image, wanted, score[i], first + i * kThreads);
    } else {
      lists.add_finalist(image, wanted, score[i], first + i * kThreads);
    }
  }
}

struct alignas(16) Search {
  int bins[kThreads], warp_totals[kWarps];
  int digit, below, size;  // of the bin that holds the key
};

// A bound with exactly `wanted` keys above `after` and up to itself. There are more than that above
// `after`. The block finds it a digit at a time, from a histogram.
OPGRAFT_DEVICE uint64_t bound_of_best(const uint64_t* keys, int count, uint64_t after, int wanted,
                                      Search& search) {
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  uint64_t prefix = 0;
  for (int shift = 64 - kDigitBits;; shift -= kDigitBits) {
    search.bins[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += kThreads) {
      const uint64_t key = keys[i], digits = key >> shift;
      if (key > after && digits >> kDigitBits == prefix)
        atomicAdd(&search.bins[digits % kThreads], 1);
    }
    __syncthreads();
    const int size = search.bins[threadIdx.x];
    int total = size;
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const int earlier = __shfl_sync(kAllLanes, total, lane - step);
      if (lane >= step) total += earlier;
    }
    if (lane == kWarpSize - 1) search.warp_totals[warp] = total;
    __syncthreads();
    for (int w = 0; w < warp; ++w) total += search.warp_totals[w];
    if (total - size < wanted && wanted <= total)
      search.digit = threadIdx.x, search.below = total - size, search.size = size;
    __syncthreads();
    prefix = prefix << kDigitBits | search.digit;
    wanted -= search.below;
    if (wanted == search.size) return ((prefix + 1) << shift) - 1;
  }
}

// A block takes one pool.
template <class T>
__global__ void __launch_bounds__(kThreads, kLeastBlocks) narrow(Lists<T> lists) {
  const int64_t image = blockIdx.x / lists.s.pools();
  const int pool = blockIdx.x % lists.s.pools(), count = *lists.pool_size(image, pool);
  const uint64_t* keys = lists.pool_keys(image, pool);
  const uint64_t bound = count > lists.s.top_k
                             ? bound_of_best(keys, count, 0, lists.s.top_k, shared<Search>())
                             : kLastKey;
  for (int first = 0; first < count; first += kThreads) {
    const int i = first + threadIdx.x;
    const uint64_t key = i < count ? keys[i] : 0;
    lists.add_finalist(image, i < count && key <= bound, score_of(key), static_cast<int>(key));
  }
}

template <class T>
struct Results {
  OPGRAFT_DEVICE void write(int64_t slot, const T* box, int width, float score, int label,
                            int index) const {
    for (int i = 0; i < width; ++i) boxes[slot * width + i] = box ? box[i] : from_float<T>(0.f);
    if (scores_like_boxes) {
      static_cast<T*>(scores)[slot] = from_float<T>(score);
    } else {
      static_cast<float*>(scores)[slot] = score;
    }
    labels[slot] = label, indices[slot] = index;
  }

  T* boxes;
  void* scores;
  bool scores_like_boxes;
  int64_t *labels, *indices, *count;
};

template <class Box>
struct Stage {
  Entry<Box> step[kThreads];
  uint64_t chunk[kChunk];
  Search search;
  Guesses guesses;
  int filled;
};

// Sorts the best `size` of the keys above `after` into the chunk. `left` keys are above it.
template <class Box>
OPGRAFT_DEVICE void sort_next(Stage<Box>& stage, const uint64_t* keys, int count, uint64_t after,
                              int left, int size) {
  const uint64_t bound =
      left > size ? bound_of_best(keys, count, after, size, stage.search) : kLastKey;
  int padded = 1;
  while (padded < size) padded *= 2;
  if (threadIdx.x == 0) stage.filled = 0;
  __syncthreads();
  for (int i = size + threadIdx.x; i < padded; i += kThreads) stage.chunk[i] = kLastKey;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += kThreads) {
    const uint64_t key = keys[i];
    if (key > after && key <= bound) stage.chunk[atomicAdd(&stage.filled, 1)] = key;
  }
  sort_in_block(stage.chunk, padded);
}

// A turn starts with the candidate `start`. It ends before `end`, or runs on where that is 0.
template <class Box, class T>
struct Turn {
  struct Candidate {
    Entry<Box> entry;
    const T* coordinates;
    int box, label;
  };

  OPGRAFT_DEVICE Candidate candidate(int64_t image, uint64_t key, bool compete) const {
    const auto [box, label] = lists.classes(static_cast<int>(key));
    const T* coordinates = boxes + lists.s.box_at(image, box, label) * Box::kCoordinates;
    const Entry<Box> entry = {read_box<Box>(coordinates, 0, true), {}, compete ? 0 : label};
    return {entry, coordinates, box, label};
  }

  OPGRAFT_DEVICE int kept_before(int64_t image) const {
    return start > 0 ? static_cast<int>(out.count[image]) : 0;
  }

  Lists<T> lists;
  const T* boxes;
  float threshold;
  CudaScratch<Box> scratch;
  Results<T> out;
  int start, end;
};

// A block compares one step of the turn's first chunk with as many of the kept boxes.
template <class Box, class T>
__global__ void __launch_bounds__(kThreads, kLeastBlocks) screen(Turn<Box, T> turn) {
  constexpr int kSteps = kChunk / kThreads;
  const Settings& s = turn.lists.s;
  const int shares = turn.start / kThreads, first = blockIdx.x % shares * kThreads;
  const int place = blockIdx.x / shares % kSteps * kThreads + threadIdx.x;
  const int64_t image = blockIdx.x / shares / kSteps, at = image * kChunk + place;
  const int total = turn.lists.counts[image], count = turn.kept_before(image);
  if (count >= s.slots || turn.start + place >= total) return;
  const auto own = turn.candidate(image, turn.scratch.chunk[at], s.classes_compete(total));
  const Entry<Box>* kept = turn.scratch.kept + image * s.slots;
  for (int k = first; k < min(first + kThreads, count); k += kWordBits) {
    if (!overlaps_with(own.entry, kept + k, count - k, turn.threshold)) continue;
    turn.scratch.suppressed[at] = true;
    break;
  }
}

template <class Box, class T>
__global__ void __launch_bounds__(kThreads, kLeastBlocks) suppress(Turn<Box, T> turn) {
  constexpr int kWidth = Box::kCoordinates;
  Stage<Box>& stage = shared<Stage<Box>>();
  const auto& [lists, boxes, threshold, scratch, out, start, end] = turn;
  const Settings& s = lists.s;
  const int64_t image = blockIdx.x, handed = image * kChunk;
  const int total = lists.counts[image], thread = threadIdx.x;
  int count = turn.kept_before(image), screened = count;
  if (start > 0 && (start >= total || count >= s.slots)) return;
  Entry<Box>* kept = scratch.kept + image * s.slots;
  uint64_t after = 0;
  for (int done = start; done < total && count < s.slots; done += kThreads) {
    if (done % kChunk == 0) {
      const int size = min(kChunk, total - done);
      if (done == start && start > 0) {
        for (int i = thread; i < size; i += kThreads) stage.chunk[i] = scratch.chunk[handed + i];
        __syncthreads();
      } else {
        sort_next(stage, lists.finalists + image * s.finalists(), total, after, total - done, size);
        screened = 0;
      }
      after = stage.chunk[size - 1];
      if (done == end && end > 0) {
        for (int i = thread; i < size; i += kThreads)
          scratch.chunk[handed + i] = stage.chunk[i], scratch.suppressed[handed + i] = false;
        break;
      }
    }
    const int place = done % kChunk + thread;
    bool alive = done + thread < total && !(screened && scratch.suppressed[handed + place]);
    const uint64_t key = alive ? stage.chunk[place] : after;
    const auto [own, coordinates, box, label] =
        turn.candidate(image, key, s.classes_compete(total));
    stage.step[thread] = own;
    for (int k = screened; alive && k < count; k += kWordBits)
      alive = !overlaps_with(own, kept + k, count - k, threshold);
    __syncthreads();

    uint32_t overlaps[kWarps] = {}, chosen[kWarps] = {};
#pragma unroll 1
    for (int first = 0; alive && first < thread; first += kWordBits) {
      const uint32_t bits = overlaps_with(own, stage.step + first, thread - first, threshold);
#pragma unroll
      for (int w = 0; w < kWarps; ++w) overlaps[w] = w * kWordBits == first ? bits : overlaps[w];
    }
    choose(chosen, alive, overlaps, stage.guesses);
    const auto [word, slot] = count_kept(chosen, count);
    if ((word >> thread % kWarpSize & 1) && slot < s.slots) {
      kept[slot] = own;
      out.write(image * s.slots + slot, coordinates, kWidth, score_of(key), label, box);
    }
    __syncthreads();
  }
  for (int slot = count + thread; start == 0 && slot < s.slots; slot += kThreads)
    out.write(image * s.slots + slot, nullptr, kWidth, 0.f, -1, -1);
  if (thread == 0) out.count[image] = min(count, s.slots);
}

template <class Box, class T>
void run_steps(const Call& call) {
  const Settings s(call.problem);
  Workspace space(call.workspace);
  const CudaScratch<Box> scratch(s, space);
  const Lists<T> lists = {s,
                          Divider32(s.classes),
                          {call, kFactors},
                          {call, kStarts},
                          scratch.counts,
                          scratch.pooled,
                          scratch.finalists};
  const Results<T> results = {call.out<T>(kKeptBoxes),
                              call.outputs[kKeptScores],
                              call.problem.out[kKeptScores].dtype == call.problem.data_type(),
                              call.out<int64_t>(kLabels),
                              call.out<int64_t>(kIndices),
                              call.out<int64_t>(kCount)};
  const int blocks = static_cast<int>(ceil_div(s.candidates(), kThreads * kScoresInFlight));
  fill_bytes(call, scratch.counts, 0, s.batch * (1 + s.pools()) * sizeof(int));
  launch(call, collect<T>, s.batch * blocks, 0, lists, Reals<T>(call, kScores),
         static_cast<float>(s.score_threshold), blocks);
  if (s.top_k > 0) launch(call, narrow<T>, s.batch * s.pools(), sizeof(Search), lists);
  const int64_t most_kept = std::min<int64_t>(s.slots, s.finalists());
  const int turns =
      static_cast<int>(std::clamp<int64_t>(ceil_div(most_kept, kChunk), 1, kMostTurns));
  const float threshold = static_cast<float>(s.iou_threshold);
  for (int i = 0; i < turns; ++i) {
    const int start = i * kChunk, end = i + 1 < turns ? start + kChunk : 0;
    const Turn<Box, T> turn = {lists, call.in<T>(kBoxes), threshold, scratch, results, start, end};
    if (i > 0)
      launch(call, screen<Box, T>, s.batch * (kChunk / kThreads) * (start / kThreads), 0, turn);
    launch(call, suppress<Box, T>, s.batch, sizeof(Stage<Box>), turn);
  }
}

}  // namespace multiclass_nms_kernels

void multiclass_nms(const Call& call) {
  using namespace multiclass_nms_kernels;
  with_gpu_type(call.problem.data_type(),
                [&](auto type) { run_steps<AlignedBox<float>, decltype(type)>(call); });
}

void multiclass_nms_rotated(const Call& call) {
  using namespace multiclass_nms_kernels;
  with_gpu_type(call.problem.data_type(),
                [&](auto type) { run_steps<RotatedBox<float>, decltype(type)>(call); });
}

}  // namespace opgraft::cuda

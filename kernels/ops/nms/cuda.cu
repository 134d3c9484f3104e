// Two kernels sort the boxes. Then for each stripe, `compare` finds its overlaps with itself and
// with all that is kept so far, and `settle` makes the greedy choice. The launches depend on the
// shape alone, and those that come after the last useful one return at once.
#include "ops/nms/greedy.cuh"

namespace opgraft::cuda {
namespace {

using namespace nms;

constexpr int kSortTile = 2048;
constexpr uint32_t kDropped = 0xffffffff;
static_assert(kStripeStep == kThreads);

template <class Box>
struct Job {
  OPGRAFT_DEVICE bool finished(int64_t image, int first) const {
    return first >= s.boxes || count[image] >= s.slots ||
           scratch.order[image * s.boxes + first] < 0;
  }

  Settings s;
  CudaScratch<Box> scratch;
  float threshold;
  int64_t *indices, *count;
};

// `size` is a power of two.
template <class T>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    sort_tiles(Reals<T> scores, float least, int boxes, int tiles, int size, uint64_t* keys) {
  uint64_t* tile = &shared<uint64_t>();
  const int first = blockIdx.x % tiles * kSortTile, count = min(size, boxes - first);
  const int64_t start = int64_t{blockIdx.x / tiles} * boxes + first;
  for (int i = threadIdx.x; i < size; i += kThreads) {
    const float score = i < count ? read(scores, start + i) : NAN;
    tile[i] = score >= least ? key_of(score, first + i) : uint64_t{kDropped} << 32 | (first + i);
  }
  sort_in_block(tile, size);
  for (int i = threadIdx.x; i < count; i += kThreads) keys[start + i] = tile[i];
}

// How many keys, in all the sorted tiles, come before this one.
OPGRAFT_DEVICE int rank_of(uint64_t key, const uint64_t* keys, int boxes) {
  constexpr int kSearches = 4;  // in flight at once
  int rank = 0;
  for (int first = 0; first < boxes; first += kSearches * kSortTile) {
    int below[kSearches] = {};
    for (int step = kSortTile; step > 0; step /= 2) {
#pragma unroll
      for (int t = 0; t < kSearches; ++t) {
        const int probe = first + t * kSortTile + below[t] + step - 1;
        if (below[t] < kSortTile && probe < boxes && keys[probe] < key) below[t] += step;
      }
    }
#pragma unroll
    for (int t = 0; t < kSearches; ++t) rank += below[t];
  }
  return rank;
}

template <class Box, class T>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    merge_tiles(Job<Box> job, Divider boxes, const T* coordinates, Integers labels) {
  const int64_t image = boxes(global_thread()).quotient, start = image * job.s.boxes;
  if (image >= job.s.batch) return;
  const uint64_t key = job.scratch.keys[global_thread()];
  const int index = static_cast<uint32_t>(key);
  const int64_t to = start + rank_of(key, job.scratch.keys + start, job.s.boxes);
  job.scratch.order[to] = key >> 32 == kDropped ? -1 : index;
  job.scratch.suppressed[to] = false;
  job.scratch.sorted[to] = {
      read_box<Box>(coordinates, start + index, true), {}, labels[start + index]};
}

// A thread takes one box, one word of its stripe, and that word's share of the kept boxes.
template <class Box>
__global__ void __launch_bounds__(kThreads, kLeastBlocks) compare(Job<Box> job, int first) {
  const int stripe = job.scratch.stripe, words = stripe / kWordBits, steps = stripe / kThreads;
  const int word = blockIdx.x % words, box = blockIdx.x / words % steps * kThreads + threadIdx.x;
  const int64_t image = blockIdx.x / words / steps, start = image * job.s.boxes + first;
  if (job.finished(image, first) || first + box >= job.s.boxes) return;
  const Entry<Box> own = job.scratch.sorted[start + box];
  if (word / kWarps <= box / kThreads) {
    job.scratch.overlaps[(image * words + word) * stripe + box] = overlaps_with(
        own, job.scratch.sorted + start + word * kWordBits, box - word * kWordBits, job.threshold);
  }
  const Entry<Box>* kept = job.scratch.kept + image * job.s.most_kept();
  const int count = static_cast<int>(job.count[image]);
  for (int k = word * kWordBits; k < count; k += stripe) {
    if (!overlaps_with(own, kept + k, count - k, job.threshold)) continue;
    job.scratch.suppressed[start + box] = true;
    break;
  }
}

struct Verdicts {
  uint32_t kept[kStripe / kWordBits];
  Guesses guesses;
};

// A block takes one image, and each thread one box of every step.
template <class Box>
__global__ void __launch_bounds__(kThreads, kLeastBlocks) settle(Job<Box> job, int first) {
  Verdicts& verdicts = shared<Verdicts>();
  const int64_t image = blockIdx.x, start = image * job.s.boxes + first;
  if (job.finished(image, first)) return;
  const int stripe = job.scratch.stripe, size = min(stripe, job.s.boxes - first);
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  int count = static_cast<int>(job.count[image]);
  for (int step = 0; step * kThreads < size && count < job.s.slots; ++step) {
    const int box = step * kThreads + threadIdx.x;
    const int index =
        box < size && !job.scratch.suppressed[start + box] ? job.scratch.order[start + box] : -1;
    const uint32_t* column = job.scratch.overlaps + image * stripe * (stripe / kWordBits) + box;
    uint32_t blocking = 0, overlaps[kWarps] = {}, kept[kWarps] = {};
    if (index >= 0) {
#pragma unroll 8
      for (int w = 0; w < step * kWarps; ++w) blocking |= column[w * stripe] & verdicts.kept[w];
#pragma unroll
      for (int w = 0; w < kWarps; ++w) overlaps[w] = column[(step * kWarps + w) * stripe];
    }
    choose(kept, index >= 0 && !blocking, overlaps, verdicts.guesses);

    const auto [own, slot] = count_kept(kept, count);
    if (lane == 0) verdicts.kept[step * kWarps + warp] = own;
    if ((own >> lane & 1) && slot < job.s.slots) {
      job.indices[image * job.s.slots + slot] = index;
      job.scratch.kept[image * job.s.most_kept() + slot] = job.scratch.sorted[start + box];
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) job.count[image] = min(count, job.s.slots);
}

template <class Box>
void suppress(const Call& call) {
  const Settings s(call.problem);
  Workspace space(call.workspace);
  const Job<Box> job = {s,
                        {s, space},
                        static_cast<float>(s.iou_threshold),
                        call.out<int64_t>(kIndices),
                        call.out<int64_t>(kCount)};
  fill_bytes(call, job.indices, 0xff, call.problem.out[kIndices].bytes());
  fill_bytes(call, job.count, 0, call.problem.out[kCount].bytes());
  with_gpu_type(call.problem.data_type(), [&](auto type) {
    using T = decltype(type);
    const int tiles = static_cast<int>(ceil_div(s.boxes, kSortTile));
    int size = 1;
    while (size < std::min(s.boxes, kSortTile)) size *= 2;
    launch(call, sort_tiles<T>, s.batch * tiles, size * sizeof(uint64_t), Reals<T>(call, kScores),
           static_cast<float>(s.least_score), s.boxes, tiles, size, job.scratch.keys);
    launch(call, merge_tiles<Box, T>, ceil_div(s.batch * s.boxes, kThreads), 0, job,
           Divider(s.boxes), call.in<T>(kBoxes), Integers(call, kLabels));
  });
  const int stripe = job.scratch.stripe;
  for (int first = 0; first < s.boxes; first += stripe) {
    launch(call, compare<Box>, s.batch * (stripe / kThreads) * (stripe / kWordBits), 0, job, first);
    launch(call, settle<Box>, s.batch, sizeof(Verdicts), job, first);
  }
}

}  // namespace

void nms_padded(const Call& call) { suppress<AlignedBox<float>>(call); }

void nms_rotated_padded(const Call& call) { suppress<RotatedBox<float>>(call); }

}  // namespace opgraft::cuda

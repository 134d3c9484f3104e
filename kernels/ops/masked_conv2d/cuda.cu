// Two kernels. The first compacts the mask and packs weights and input into rows of channels, each
// job in its own blocks. The second is the gather-GEMM. The host never learns the active count.
#include "common/cuda/gather_gemm.cuh"
#include "ops/masked_conv2d/op.h"

namespace opgraft::cuda {
namespace {

using namespace masked;

constexpr int kPixelsPerThread = 4;  // when compacting
constexpr int kPixelLanes = 8;       // threads side by side along the pixels, when packing input

template <class T>
constexpr int kPackedPixels = kPixelLanes * kPerVector<T>;

template <class T>
struct Job {
  Job(const Call& call, const CudaScratch& scratch)
      : g(call.problem),
        scratch(scratch),
        x(call.in<T>(kInput)),
        weight(call.in<T>(kWeight)),
        mask(call, kMask),
        out_plane(g.out.plane()),
        group_chunks(scratch.group_chunks) {}

  Geometry g;
  CudaScratch scratch;
  const T *x, *weight;
  Integers mask;
  Divider32 out_plane, group_chunks;
};

struct Preparation {
  int compact_blocks, weight_blocks, tiles_per_image;
  bool vector_loads;  // whether planes of the input are whole, aligned vectors
};

struct Shared {
  int warp_counts[kWarps], block_start;
  bool needed[kPackedPixels<Half>];
};

// A block keeps its pixels in order. The order of blocks varies, which changes no result.
template <class T>
OPGRAFT_DEVICE void compact(const Job<T>& job, int block) {
  Shared& s = shared<Shared>();
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int first = (block * kWarps + warp) * kWarpSize * kPixelsPerThread + lane;
  unsigned votes[kPixelsPerThread];
  int count = 0;
#pragma unroll
  for (int u = 0; u < kPixelsPerThread; ++u) {
    const auto [n, at] = job.out_plane(first + u * kWarpSize);
    votes[u] =
        __ballot_sync(kAllLanes, n < job.g.batch && job.mask[n * job.g.mask_stride + at] > 0);
    count += __popc(votes[u]);
  }
  if (lane == 0) s.warp_counts[warp] = count;
  __syncthreads();
  int before = 0, total = 0;
#pragma unroll
  for (int w = 0; w < kWarps; ++w) {
    before += w < warp ? s.warp_counts[w] : 0;
    total += s.warp_counts[w];
  }
  if (threadIdx.x == 0) s.block_start = atomicAdd(job.scratch.count, total);
  __syncthreads();
  int32_t* to = job.scratch.active + s.block_start + before;
#pragma unroll
  for (int u = 0; u < kPixelsPerThread; ++u) {
    if (votes[u] >> lane & 1) to[__popc(votes[u] & ((1u << lane) - 1))] = first + u * kWarpSize;
    to += __popc(votes[u]);
  }
}

template <class T>
OPGRAFT_DEVICE void pack_weights(const Job<T>& job, int block) {
  constexpr int kWidth = kPerVector<T>;
  const Geometry& g = job.g;
  const int64_t index = int64_t{block} * kThreads + threadIdx.x;
  const int per_output = g.taps() * job.scratch.group_chunks;
  const int64_t o = index / per_output;
  if (o >= g.out.channels) return;
  const auto [tap, chunk] = job.group_chunks(static_cast<int>(index - o * per_output));
  Pack<T, kWidth> pack;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const int c = chunk * kWidth + i;
    if (c < g.group_inputs) pack.set(i, job.weight[(o * g.group_inputs + c) * g.taps() + tap]);
  }
  store(reinterpret_cast<T*>(job.scratch.weights + index), pack);
}

// The output position that reads input position `at` through `tap`, or -1.
OPGRAFT_DEVICE int reader(const Axis& axis, int at, int tap, int outputs) {
  const int origin = at + axis.pad - tap * axis.dilation, output = origin / axis.stride;
  return origin >= 0 && output * axis.stride == origin && output < outputs ? output : -1;
}

// Packs one tile of pixels, skipping those that no active output reads. Each thread transposes a
// square of pixels by channels in registers, so loads and stores are both 16 bytes wide.
template <class T>
OPGRAFT_DEVICE void pack_input(const Job<T>& job, const Preparation& prep, int block) {
  constexpr int kWidth = kPerVector<T>, kPixels = kPackedPixels<T>;
  const Geometry& g = job.g;
  Shared& s = shared<Shared>();
  const int n = block / prep.tiles_per_image, tile = block % prep.tiles_per_image * kPixels;
  const int plane = static_cast<int>(g.in.plane());

  if (threadIdx.x < kPixels) s.needed[threadIdx.x] = false;
  __syncthreads();
  const int probe = tile + threadIdx.x % kPixels;
  for (int tap = threadIdx.x / kPixels; tap < g.taps() && probe < plane;
       tap += kThreads / kPixels) {
    const int y = reader(g.y, probe / g.in.w, tap / g.x.kernel, g.out.h);
    const int x = reader(g.x, probe % g.in.w, tap % g.x.kernel, g.out.w);
    if (y >= 0 && x >= 0 && job.mask[n * g.mask_stride + y * g.out.w + x] > 0)
      s.needed[probe - tile] = true;
  }
  __syncthreads();

  const int first = tile + threadIdx.x % kPixelLanes * kWidth;
  unsigned needed = 0;
#pragma unroll
  for (int p = 0; p < kWidth; ++p) needed |= s.needed[first - tile + p] << p;
  const int row_chunks = g.groups * job.scratch.group_chunks;
  for (int chunk = threadIdx.x / kPixelLanes; needed && chunk < row_chunks;
       chunk += kThreads / kPixelLanes) {
    const auto [group, part] = job.group_chunks(chunk);
    const int channels = g.group_inputs - part * kWidth;
    const T* from = job.x + n * g.in.image_stride + first * g.in.pixel_stride +
                    (group * g.group_inputs + part * kWidth) * g.in.channel_stride;
    Chunk* to = job.scratch.input + (int64_t{n} * plane + first) * row_chunks + chunk;
    if (prep.vector_loads) {
      Pack<T, kWidth> square[kWidth];
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        if (c < channels) square[c] = load<kWidth>(from + c * g.in.channel_stride);
      }
#pragma unroll
      for (int p = 0; p < kWidth; ++p) {
        Pack<T, kWidth> pack;
#pragma unroll
        for (int c = 0; c < kWidth; ++c) pack.set(c, square[c][p]);
        if (needed >> p & 1) store(reinterpret_cast<T*>(to + int64_t{p} * row_chunks), pack);
      }
      continue;
    }
    for (unsigned left = needed; left; left &= left - 1) {
      const int p = __ffs(left) - 1;
      Pack<T, kWidth> pack;
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        if (c < channels) pack.set(c, from[p * g.in.pixel_stride + c * g.in.channel_stride]);
      }
      store(reinterpret_cast<T*>(to + int64_t{p} * row_chunks), pack);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, kLeastBlocks) prepare(Job<T> job, Preparation prep) {
  const int block = blockIdx.x;
  if (block < prep.compact_blocks) {
    compact(job, block);
  } else if (block < prep.compact_blocks + prep.weight_blocks) {
    pack_weights(job, block - prep.compact_blocks);
  } else {
    pack_input(job, prep, block - prep.compact_blocks - prep.weight_blocks);
  }
}

// The gather-GEMM's source: a row is an active pixel, and K runs over taps, then channels.
template <class T>
struct Patches {
  struct Row {
    int image, y, x;  // the number of the image's first pixel, and the first tap's position
  };
  struct Step {
    int dy, dx, chunk;
  };
  // Puts a row or a step outside the image, whatever is added to it, without overflow.
  static constexpr int kOutside = -kMaxPixels;

  Patches(const Call& call, const Job<T>& job, const void* input)
      : groups(job.g.groups),
        columns(job.g.group_outputs),
        chunks(job.g.taps() * job.scratch.group_chunks),
        weights(reinterpret_cast<const uint4*>(job.scratch.weights)),
        job(job),
        input(static_cast<const uint4*>(input)),
        biases(call.in<T>(kBias)),
        y(call.out<T>(0)),
        out_width(job.g.out.w),
        kernel_width(job.g.x.kernel) {}

  OPGRAFT_DEVICE int rows() const { return *job.scratch.count; }

  OPGRAFT_DEVICE Row row(int index, bool valid) const {
    if (!valid) return {0, kOutside, 0};
    const auto [n, at] = job.out_plane(job.scratch.active[index]);
    const auto [down, across] = out_width(at);
    return {n * job.g.in.h * job.g.in.w, job.g.y.origin(down), job.g.x.origin(across)};
  }

  OPGRAFT_DEVICE Step step(int group, int chunk) const {
    if (chunk >= chunks) return {0, kOutside, 0};
    const auto [tap, part] = job.group_chunks(chunk);
    const auto [i, j] = kernel_width(tap);
    return {i * job.g.y.dilation, j * job.g.x.dilation, group * job.scratch.group_chunks + part};
  }

  OPGRAFT_DEVICE void fetch(uint4* to, const Row& row, const Step& step) const {
    const unsigned down = row.y + step.dy, across = row.x + step.dx;
    const bool inside = down < unsigned(job.g.in.h) && across < unsigned(job.g.in.w);
    const unsigned pixel = inside ? row.image + down * job.g.in.w + across : 0;
    copy_async(to,
               input + uint64_t{pixel} * unsigned(groups * job.scratch.group_chunks) + step.chunk,
               inside);
  }

  OPGRAFT_DEVICE float bias(int column) const { return biases ? to_float(biases[column]) : 0.f; }

  struct Sink {
    OPGRAFT_DEVICE void operator()(int column, float value) const {
      pixel[column * stride] = from_float<T>(value);
    }
    T* pixel;
    int64_t stride;
  };

  OPGRAFT_DEVICE Sink sink(int index) const {
    const auto [n, at] = job.out_plane(job.scratch.active[index]);
    return {y + n * job.g.out.image_stride + at * job.g.out.pixel_stride, job.g.out.channel_stride};
  }

  int groups, columns, chunks;
  const uint4* weights;
  Job<T> job;
  const uint4* input;
  const T* biases;
  T* y;
  Divider32 out_width, kernel_width;
};

template <class T>
void convolve(const Call& call) {
  Workspace space(call.workspace);
  const Job<T> job(call, CudaScratch(call.problem, space));
  const Geometry& g = job.g;
  const bool aligned = common_alignment({job.x}) == kVectorBytes;
  const bool packed = aligned && g.in.channel_stride == 1 && g.group_inputs % kPerVector<T> == 0;
  const Preparation prep = {
      static_cast<int>(ceil_div(g.pixels(), kThreads * kPixelsPerThread)),
      static_cast<int>(ceil_div(g.out.channels * g.taps() * job.scratch.group_chunks, kThreads)),
      packed ? 0 : static_cast<int>(ceil_div(g.in.plane(), kPackedPixels<T>)),
      aligned && g.in.pixel_stride == 1 && g.in.plane() % kPerVector<T> == 0};

  fill_bytes(call, job.scratch.count, 0, sizeof(int32_t));
  launch(call, prepare<T>,
         prep.compact_blocks + prep.weight_blocks + g.batch * prep.tiles_per_image, sizeof(Shared),
         job, prep);
  // Zeroed last, so that the scattered results land in lines that are still in the L2 cache.
  fill_bytes(call, call.outputs[0], 0, call.problem.out[0].bytes());
  const void* rows = packed ? static_cast<const void*>(job.x) : job.scratch.input;
  launch_gather_gemm<T>(call, Patches<T>(call, job, rows), g.pixels());
}

}  // namespace

void masked_conv2d(const Call& call) {
  with_gpu_type(call.problem.data_type(), [&](auto type) { convolve<decltype(type)>(call); });
}

}  // namespace opgraft::cuda

// Kernels in the style of CUDA's textbooks, as an extension's author may bring them.
#include <cuda_runtime.h>

namespace {

constexpr int kTile = 10, kFunctions = 10;

// Blocks of 10 by 10 threads, so the last warp has four lanes.
__global__ void transpose(const float* x, float* y, int rows, int columns) {
  __shared__ float tile[kTile][kTile + 1];
  int row = blockIdx.y * kTile + threadIdx.y, column = blockIdx.x * kTile + threadIdx.x;
  if (row < rows && column < columns) tile[threadIdx.y][threadIdx.x] = x[row * columns + column];
  __syncthreads();
  row = blockIdx.y * kTile + threadIdx.x, column = blockIdx.x * kTile + threadIdx.y;
  if (row < rows && column < columns) y[column * rows + row] = tile[threadIdx.x][threadIdx.y];
}

// The array is indexed at run time, which puts it in local memory.
__global__ void evaluate(const float* x, float* y, int count, int first) {
  const int i = threadIdx.x;
  if (i >= count) return;
  const float v = x[i];
  const float results[kFunctions] = {expf(v), logf(v),   tanhf(v), powf(v, 1.7f), sinf(v),
                                     cosf(v), roundf(v), erff(v),  rsqrtf(v),     atan2f(v, 2.f)};
  for (int f = first; f < kFunctions; ++f) y[f * count + i] = results[f];
}

// Each warp adds its values twice: by shuffles, and through shared memory with or without a wait.
__global__ void add_up(const float* x, float* y, bool wait) {
  __shared__ float values[64];
  float sum = values[threadIdx.x] = x[threadIdx.x];
  for (int step = warpSize / 2; step > 0; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
  if (wait) __syncwarp();
  if (threadIdx.x % warpSize != 0) return;
  float again = 0;
  for (int lane = 0; lane < warpSize; ++lane) again += values[threadIdx.x + lane];
  atomicAdd(y, sum);
  atomicAdd(y + 1, again);
}

// A warp's barrier does not order it with another warp.
__global__ void read_across_warps(float* y) {
  __shared__ float values[64];
  values[threadIdx.x] = 1;
  __syncwarp();
  y[threadIdx.x] = values[threadIdx.x % 32];
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void opgraft_transpose(const float* x, float* y, int rows, int columns) {
  const dim3 grid((columns + kTile - 1) / kTile, (rows + kTile - 1) / kTile);
  transpose<<<grid, dim3(kTile, kTile)>>>(x, y, rows, columns);
}

void opgraft_evaluate(const float* x, float* y, int count) { evaluate<<<1, 50>>>(x, y, count, 0); }

void opgraft_add_up(const float* x, float* y, int wait) { add_up<<<1, 64>>>(x, y, wait); }

void opgraft_read_across_warps(const float*, float* y) { read_across_warps<<<1, 64>>>(y); }

}  // extern "C"
#pragma GCC visibility pop

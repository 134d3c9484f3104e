// A kernel with faults that can be switched on, to show that the emulator catches each.
#include "common/cuda/device.cuh"

namespace opgraft::cuda {
namespace {

enum Planted {
  kNone,
  kOverrun,
  kNoBarrier,
  kNoWait,
  kSharedOverrun,
  kMisaligned,
  kDivergentBarrier
};

// Reverses 256 vectors through shared memory.
__global__ void reverse(const float* x, float* y, int fault) {
  const int i = threadIdx.x, last = kThreads - 1;
  uint4* staged = &shared<uint4>();
  copy_async(staged + i + (fault == kSharedOverrun), x + 4 * i + (fault == kMisaligned && i == 0),
             true);
  commit_copies();
  if (fault != kNoWait) wait_copies<0>();
  if (fault != kNoBarrier && (fault != kDivergentBarrier || i < last)) __syncthreads();
  reinterpret_cast<uint4*>(y)[i + (fault == kOverrun)] = staged[last - i];
}

}  // namespace
}  // namespace opgraft::cuda

extern "C" __attribute__((visibility("default"))) void opgraft_planted(const float* x, float* y,
                                                                       int fault) {
  cudaLaunchConfig_t config = {1, opgraft::cuda::kThreads, opgraft::cuda::kThreads * sizeof(uint4),
                               nullptr};
  cudaLaunchKernelEx(&config, opgraft::cuda::reverse, x, y, fault);
}

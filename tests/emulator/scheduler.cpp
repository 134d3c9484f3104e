// Runs a grid one block at a time, with a fiber for each thread. A warp runs as far as it can
// before the next one starts, which is the schedule most likely to expose a missing barrier.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdio>
#include <deque>
#include <map>
#include <numeric>
#include <random>
#include <vector>

#include "fiber.h"

dim3 threadIdx, blockIdx, gridDim;

namespace emulator {

namespace {

constexpr size_t kMaxThreads = 1024, kDefaultShared = 48 * 1024, kMaxShared = 64 * 1024;
constexpr int kPoison = 0xff;  // NaN in every floating type

enum class Status { kInExchange, kAtBarrier, kDone };

void thread_main();

struct Thread {
  Fiber fiber{thread_main};
  Status status = Status::kDone;
  int barrier_line = 0, exchanges = 0;
  std::vector<std::pair<void*, uint4>> open_copies;
  std::deque<std::vector<std::pair<void*, uint4>>> copy_groups;
};

std::deque<Thread> threads;
// Two sets, as a lane may reach its next exchange while others still read the last.
Slot slots[kMaxThreads / kLanes][2][kLanes];
const std::function<void()>* kernel_body;
void* block_shared;
std::map<const void*, size_t> shared_limits;
std::mt19937 random_order;

Thread& current() { return threads[threadIdx.x]; }

void pause(Status status) {
  current().status = status;
  current().fiber.yield();
}

void thread_main() {
  for (;;) {
    (*kernel_body)();
    pause(Status::kDone);
  }
}

std::vector<unsigned> in_order(unsigned count) {
  std::vector<unsigned> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (state.order == Order::kBackward) std::reverse(indices.begin(), indices.end());
  if (state.order == Order::kShuffled) std::shuffle(indices.begin(), indices.end(), random_order);
  return indices;
}

unsigned count_in(Status status, unsigned first, unsigned count) {
  return std::count_if(threads.begin() + first, threads.begin() + first + count,
                       [=](const Thread& thread) { return thread.status == status; });
}

// Until every lane has finished or is at a barrier.
void run_warp(unsigned first) {
  const std::vector<unsigned> lanes = in_order(kLanes);
  for (;;) {
    for (unsigned lane : lanes) {
      threadIdx = first + lane;
      current().fiber.resume();
    }
    const unsigned waiting = count_in(Status::kInExchange, first, kLanes);
    if (waiting == 0) return;
    if (waiting < kLanes) report("only some lanes of a warp reached a shuffle, vote or mma");
  }
}

void run_block(unsigned size) {
  for (unsigned i = 0; i < size; ++i) {
    threads[i].exchanges = 0;
    threads[i].open_copies.clear();
    threads[i].copy_groups.clear();
  }
  for (;;) {
    for (unsigned warp : in_order(size / kLanes)) run_warp(warp * kLanes);
    if (count_in(Status::kDone, 0, size) == size) return;
    for (unsigned i = 0; i < size; ++i) {
      if (threads[i].status != Status::kAtBarrier ||
          threads[i].barrier_line != threads[0].barrier_line) {
        report("only some threads of a block reached a barrier");
      }
    }
  }
}

}  // namespace

void report(const char* fault) {
  std::fprintf(stderr, "emulator: %s (block %u)\n", fault, blockIdx.x);
  std::_Exit(1);
}

cudaError_t allow_shared(const void* kernel, size_t bytes) {
  if (bytes > kMaxShared) return cudaErrorInvalidValue;
  shared_limits[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, const void* kernel,
                     const std::function<void()>& body) {
  const unsigned size = config.blockDim.x;
  const size_t shared = config.dynamicSmemBytes;
  if (config.gridDim.x == 0 || size == 0 || size > kMaxThreads || size % kLanes != 0 ||
      shared > std::max(kDefaultShared, shared_limits[kernel])) {
    return cudaErrorInvalidValue;
  }
  if (state.launches < static_cast<int64_t>(std::size(state.grids)))
    state.grids[state.launches] = config.gridDim.x;
  random_order.seed(state.seed + state.launches++);
  if (state.dry_run) return cudaSuccess;
  state.default_stream_calls += !config.stream;
  if (threads.size() < size) threads.resize(size);
  kernel_body = &body;
  gridDim = config.gridDim;
  cudaMalloc(&block_shared, shared);
  for (unsigned block : in_order(gridDim.x)) {
    blockIdx = block;
    std::memset(block_shared, kPoison, shared);
    run_block(size);
  }
  return cudaFree(block_shared);
}

void block_barrier(int line) {
  current().barrier_line = line;
  pause(Status::kAtBarrier);
}

void* shared_memory() { return block_shared; }

const Slot* exchange(const void* value, size_t size) {
  Slot* set = slots[threadIdx.x / kLanes][current().exchanges++ % 2];
  std::memcpy(set + lane(), value, size);
  pause(Status::kInExchange);
  return set;
}

void start_copy(void* to, const uint4& value) { current().open_copies.emplace_back(to, value); }

void commit_copies() {
  current().copy_groups.push_back(std::move(current().open_copies));
  current().open_copies.clear();
}

void wait_copies(size_t pending_groups) {
  for (auto& groups = current().copy_groups; groups.size() > pending_groups; groups.pop_front()) {
    for (const auto& [to, value] : groups.front()) *static_cast<uint4*>(to) = value;
  }
}

}  // namespace emulator

extern "C" __attribute__((visibility("default"))) emulator::State* opgraft_emulator_state() {
  return &emulator::state;
}

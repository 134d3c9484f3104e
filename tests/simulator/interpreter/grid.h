// Runs one launch of a kernel to its end.
#pragma once

#include "interpreter/ptx.h"

namespace simulator {

struct Launch {
  const Kernel& kernel;
  std::vector<char> parameters;
  uint32_t blocks, threads;
  size_t shared_bytes;
  int device;
  bool backwards;  // the order of blocks and of warps, on which only atomics can depend
};

// How many times a warp ran each opcode.
using InstructionCounts = std::map<std::string, int64_t>;

// Throws a fault that names the block, the thread and the instruction.
void run_grid(const Launch& launch, DeviceMemory& memory, InstructionCounts& counts);

}  // namespace simulator

// Runs one launch of a kernel to its end.
#pragma once

#include "interpreter/ptx.h"

namespace simulator {

struct Extent {
  uint32_t x, y, z;

  uint32_t count() const { return x * y * z; }
  std::array<uint32_t, 3> sizes() const { return {x, y, z}; }
  std::array<uint32_t, 3> place_of(uint32_t index) const {
    return {index % x, index / x % y, index / x / y};
  }
};

struct Launch {
  const Kernel& kernel;
  std::vector<char> parameters;
  Extent blocks, threads;
  size_t shared_bytes;  // static and dynamic
  int device;
  bool backwards;  // the order of blocks and of warps, on which only atomics can depend
};

// How many times a warp ran each opcode.
using InstructionCounts = std::map<std::string, int64_t>;

// Gives how many instructions the busiest block ran. Throws a fault that names the block, the
// thread and the instruction.
int64_t run_grid(const Launch& launch, DeviceMemory& memory, InstructionCounts& counts);

}  // namespace simulator

#include "interpreter/grid.h"

#include <algorithm>

namespace simulator {
namespace {

class Grid {
 public:
  Grid(const Launch& launch, DeviceMemory& memory)
      : launch_(launch),
        code_(launch.kernel.code),
        block_{memory, launch.device, launch.parameters, launch.kernel.local_bytes, {}, {}, {}},
        counts_(code_.size()) {
    const int registers = launch.kernel.registers, threads = launch.threads.count();
    const int warps = (threads + kLanes - 1) / kLanes;
    // Kept between launches, as clearing it would take longer than most of them.
    static auto& pool = *new std::vector<Register>;
    pool.resize(std::max<size_t>(pool.size(), warps * registers));
    for (int w = 0; w < warps; ++w) {
      const Mask lanes = kAllLanes >> std::max((w + 1) * kLanes - threads, 0);
      Warp& warp = warps_.emplace_back(Warp{&block_, &pool[w * registers], w * kLanes, lanes});
      for (const auto& [index, bits] : launch.kernel.constants) broadcast(warp, index, bits);
      broadcast(warp, kThreadCount, launch.threads.sizes());
      broadcast(warp, kBlockCount, launch.blocks.sizes());
      for (int lane = 0; lane < kLanes; ++lane) {
        const auto place = launch.threads.place_of(warp.first_thread + lane);
        for (int axis = 0; axis < 3; ++axis)
          warp.registers[kThreadIndex + axis].set(lane, place[axis]);
        warp.registers[kLaneIndex].set(lane, lane);
        const Mask own = Mask{1} << lane, below = own - 1;
        const Mask masks[] = {own, below, below | own, ~(below | own), ~below};
        for (int i = 0; i < 5; ++i) warp.registers[kLaneMasks + i].set(lane, masks[i]);
      }
    }
    if (launch.backwards) std::ranges::reverse(warps_);
  }

  ~Grid() { block_.memory.forget_accesses(); }

  int64_t run(InstructionCounts& counts) {
    int64_t most = 0;
    for (uint32_t i = 0, blocks = launch_.blocks.count(); i < blocks; ++i) {
      const uint32_t index = launch_.backwards ? blocks - 1 - i : i;
      in_this_block_ = 0;
      try {
        run_block(index);
      } catch (const Fault& fault) {
        fail(fault.what(), "\n  at ", code_[running_].opcode, ", instruction ", running_,
             ", near thread ", block_.clock.thread, " of block ", index);
      }
      most = std::max(most, in_this_block_);
    }
    for (size_t i = 0; i < code_.size(); ++i) {
      if (counts_[i]) counts[code_[i].opcode] += counts_[i];
    }
    return most;
  }

 private:
  // Lanes of one warp that are at the same instruction.
  struct Group {
    int at;
    Mask lanes;
  };

  static void broadcast(Warp& warp, int index, uint64_t bits) {
    std::ranges::fill(warp.registers[index].bits, bits);
  }

  static void broadcast(Warp& warp, Special first, const std::array<uint32_t, 3>& values) {
    for (int axis = 0; axis < 3; ++axis) broadcast(warp, first + axis, values[axis]);
  }

  void next_epoch() {
    block_.clock.advance();
    block_.clock.barrier_epoch = block_.clock.epoch;
  }

  void run_block(uint32_t index) {
    block_.shared.emplace("shared", launch_.shared_bytes);
    block_.local.emplace("local", block_.local_bytes * launch_.threads.count());
    next_epoch();
    block_.clock.block_epoch = block_.clock.epoch;
    for (Warp& warp : warps_) {
      broadcast(warp, kBlockIndex, launch_.blocks.place_of(index));
      for (AsyncCopies& copies : warp.copies) copies.open.clear(), copies.committed.clear();
    }
    for (int start = 0;; next_epoch()) {
      std::optional<int> stop;
      for (Warp& warp : warps_) {
        const int own = run_warp(warp, start);
        if (stop.value_or(own) != own) report_divergent_barrier(own, *stop);
        stop = own;
      }
      if (*stop == kReturned) return;
      start = *stop + 1;
    }
  }

  [[noreturn]] void report_divergent_barrier(int one, int other) {
    running_ = std::max(one, other);
    fail("a divergent barrier: only some threads of the block reached it");
  }

  // Gives the barrier at which all the lanes stopped, or kReturned. Of the lanes that can go on,
  // those furthest back run first, which lets branches join again.
  int run_warp(Warp& warp, int start) {
    block_.clock.thread = warp.first_thread;
    block_.clock.warp_epoch = block_.clock.barrier_epoch;
    ready_.assign({{start, warp.lanes}});
    waiting_.clear();
    std::optional<int> stop;
    while (!ready_.empty()) {
      const Group group = ready_.back();
      ready_.pop_back();
      const std::optional<int> own = run_group(warp, group);
      if (own && stop.value_or(*own) != *own) report_divergent_barrier(*own, *stop);
      if (own) stop = own;
    }
    if (!waiting_.empty()) {
      running_ = waiting_.begin()->first;
      fail("a divergent warp: only some of the lanes that an instruction needs reached it");
    }
    return stop.value();
  }

  // Keeps the groups in falling order, and merges those that meet.
  void make_ready(Group group) {
    const auto place = std::ranges::lower_bound(ready_, group.at, std::greater{}, &Group::at);
    if (place != ready_.end() && place->at == group.at) {
      place->lanes |= group.lanes;
    } else {
      ready_.insert(place, group);
    }
  }

  // Those of the lanes at a collective instruction that need wait for no other.
  static Mask with_all_their_members(Warp& warp, const Instruction& instruction, Mask arrived) {
    const Operation& operation = instruction.operation;
    Mask ready = 0;
    warp.each_thread(arrived, [&](int lane) {
      const Mask members =
          operation.flow == Flow::kCollective
              ? kAllLanes
              : warp.operand(instruction, operation.operand_count - 1).get<Mask>(lane);
      ready |= Mask{!(members & warp.lanes & ~arrived)} << lane;
    });
    return ready;
  }

  // Gives where the lanes stopped, or nothing if they have made way for others.
  std::optional<int> run_group(Warp& warp, Group group) {
    for (auto& [at, lanes] = group; ready_.empty() || at < ready_.back().at;) {
      const Instruction& instruction = code_.at(running_ = at++);
      ++counts_[running_], ++in_this_block_;
      Mask active = lanes;
      if (instruction.guard >= 0) {
        const Mask holds = warp.registers[instruction.guard].true_lanes();
        active &= instruction.guard_negated ? ~holds : holds;
        if (!active) continue;
      }
      const Flow flow = instruction.operation.flow;
      if (flow == Flow::kNext) {
        instruction.operation.run(warp, instruction, active);
        continue;
      }
      if (active != lanes) make_ready({at, lanes & ~active});
      lanes = active;
      if (flow == Flow::kReturn) return kReturned;
      if (flow == Flow::kBarrier) return running_;
      if (flow == Flow::kBranch) {
        at = instruction.target;
        continue;
      }
      if (lanes != warp.lanes) {
        Mask& arrived = waiting_[running_] |= lanes;
        lanes = with_all_their_members(warp, instruction, arrived);
        if (!(arrived &= ~lanes)) waiting_.erase(running_);
        if (!lanes) return {};
      }
      instruction.operation.run(warp, instruction, lanes);
    }
    make_ready(group);
    return {};
  }

  static constexpr int kReturned = -1;

  const Launch& launch_;
  const std::vector<Instruction>& code_;
  Block block_;
  std::vector<Warp> warps_;
  std::vector<int64_t> counts_;
  int64_t in_this_block_ = 0;
  int running_ = 0;
  std::vector<Group> ready_;
  std::map<int, Mask> waiting_;  // at a collective instruction, for the rest of their warp
};

}  // namespace

int64_t run_grid(const Launch& launch, DeviceMemory& memory, InstructionCounts& counts) {
  return Grid(launch, memory).run(counts);
}

}  // namespace simulator

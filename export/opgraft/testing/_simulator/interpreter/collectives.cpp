// Instructions that a whole warp runs together: shuffles, votes and the tensor cores'.
#include "interpreter/fragments.h"
#include "interpreter/halves.h"
#include "interpreter/warp.h"

namespace simulator {
namespace {

void require_whole_warp(const Warp& warp, const Register& members) {
  for (int lane = 0; lane < std::popcount(warp.lanes); ++lane) {
    if (~members.get<Mask>(lane) & warp.lanes)
      lacks("shuffles, votes and barriers among part of a warp");
  }
}

enum class Shuffle { kUp, kDown, kButterfly, kNamed };

// The operands are the result, whether its source was in range, the value, the source, the
// segments and the members. A lane whose source is out of range keeps its own value.
template <Shuffle kMode>
void shuffle(Warp& warp, const Instruction& instruction, Mask) {
  require_whole_warp(warp, warp.operand(instruction, 5));
  const Register values = warp.operand(instruction, 2), sources = warp.operand(instruction, 3);
  const Register segments = warp.operand(instruction, 4);
  for (int lane = 0; lane < std::popcount(warp.lanes); ++lane) {
    const int given = sources.get<uint32_t>(lane) % kLanes,
              fixed = segments.get<uint32_t>(lane) >> 8 & 31;
    const int first = lane & fixed, limit = first | (segments.get<uint32_t>(lane) & 31 & ~fixed);
    const int asked = kMode == Shuffle::kUp          ? lane - given
                      : kMode == Shuffle::kDown      ? lane + given
                      : kMode == Shuffle::kButterfly ? lane ^ given
                                                     : first | (given & ~fixed);
    const bool in_range = kMode == Shuffle::kUp ? asked >= limit : asked <= limit;
    const int source = in_range ? asked : lane;
    // What a lane that does not exist gives is undefined. All ones are NaN in every floating type.
    warp.operand(instruction, 0)
        .set(lane, warp.lanes >> source & 1 ? values.get<uint32_t>(source) : ~0u);
    warp.operand(instruction, 1).set(lane, in_range);
  }
}

// Result{}(votes, lanes) is what every lane gets.
template <class Result>
void vote(Warp& warp, const Instruction& instruction, Mask) {
  require_whole_warp(warp, warp.operand(instruction, 2));
  const Mask result = Result{}(warp.operand(instruction, 1).true_lanes() & warp.lanes, warp.lanes);
  for (int lane = 0; lane < kLanes; ++lane) warp.operand(instruction, 0).set(lane, result);
}

void synchronise_warp(Warp& warp, const Instruction& instruction, Mask) {
  require_whole_warp(warp, warp.operand(instruction, 0));
  Clock& clock = warp.block->clock;
  clock.advance();
  clock.warp_epoch = clock.epoch;
}

void require_every_lane(const Warp& warp) {
  if (warp.lanes != kAllLanes) fail("a matrix instruction in a warp that lacks some lanes");
}

void load_matrices(Warp& warp, const Instruction& instruction, Mask) {
  require_every_lane(warp);
  Block& block = *warp.block;
  uint32_t rows[kLanes][4];
  warp.each_thread(kAllLanes, [&](int lane) {
    constexpr int kSize = sizeof rows[0];
    const uint64_t address =
        warp.operand(instruction, 4).get<uint64_t>(lane) + instruction.offsets[0];
    const size_t at = shared_offset(block, address, kSize);
    std::memcpy(rows[lane], block.shared->load(block.clock, at, kSize), kSize);
  });
  for (int word = 0; word < 4; ++word) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto [row, column] = fragments::in_loaded_rows(lane, word);
      warp.operand(instruction, word).set(lane, rows[row][column]);
    }
  }
}

struct F16 {
  static constexpr int kPerWord = 2;
  static float element(uint32_t word, int i) { return from_f16(word >> 16 * i); }
};

struct Bf16 {
  static constexpr int kPerWord = 2;
  static float element(uint32_t word, int i) { return from_bf16(word >> 16 * i); }
};

struct Tf32 {
  static constexpr int kPerWord = 1;
  static float element(uint32_t word, int) { return std::bit_cast<float>(word & 0xffffe000); }
};

// PTX leaves the rounding of the sum open, so this takes the less accurate way.
float round_towards_zero(double sum) {
  const float nearest = static_cast<float>(sum);
  const bool beyond = std::isfinite(nearest) && std::fabs(nearest) > std::fabs(sum);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(nearest) - beyond);
}

// The operands are the registers of D, A, B and C.
template <class Type, int kDepth>
struct Product {
  static constexpr int kPerWord = Type::kPerWord;
  static constexpr int kElementsOfA = 16 * kDepth / kLanes, kElementsOfB = 8 * kDepth / kLanes;
  static constexpr int kA = 4, kB = kA + kElementsOfA / kPerWord, kC = kB + kElementsOfB / kPerWord;

  static void run(Warp& warp, const Instruction& instruction, Mask) {
    require_every_lane(warp);
    double a[16][kDepth], b[kDepth][8], sums[16][8];
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto element = [&](int first, int i) {
        return Type::element(warp.operand(instruction, first + i / kPerWord).get<uint32_t>(lane),
                             i % kPerWord);
      };
      for (int i = 0; i < kElementsOfA; ++i) {
        const auto [row, k] = fragments::in_a(lane, i, kPerWord);
        a[row][k] = element(kA, i);
      }
      for (int i = 0; i < kElementsOfB; ++i) {
        const auto [column, k] = fragments::in_b(lane, i, kPerWord);
        b[k][column] = element(kB, i);
      }
      for (int i = 0; i < 4; ++i) {
        const auto [row, column] = fragments::in_c(lane, i);
        sums[row][column] = warp.operand(instruction, kC + i).get<float>(lane);
      }
    }
    for (int row = 0; row < 16; ++row) {
      for (int k = 0; k < kDepth; ++k) {
        for (int column = 0; column < 8; ++column) sums[row][column] += a[row][k] * b[k][column];
      }
    }
    for (int i = 0; i < 4; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const auto [row, column] = fragments::in_c(lane, i);
        warp.operand(instruction, i).set(lane, round_towards_zero(sums[row][column]));
      }
    }
  }

  static constexpr Operation kOperation = {run, kC + 4, Flow::kCollective};
};

}  // namespace

void add_collective_operations(Operations& table) {
  table["shfl.sync.up.b32"] = {shuffle<Shuffle::kUp>, 6, Flow::kCollective};
  table["shfl.sync.down.b32"] = {shuffle<Shuffle::kDown>, 6, Flow::kCollective};
  table["shfl.sync.bfly.b32"] = {shuffle<Shuffle::kButterfly>, 6, Flow::kCollective};
  table["shfl.sync.idx.b32"] = {shuffle<Shuffle::kNamed>, 6, Flow::kCollective};
  using Any = decltype([](Mask votes, Mask) { return votes != 0; });
  table["vote.sync.ballot.b32"] = {vote<std::bit_and<Mask>>, 3, Flow::kCollective};
  table["vote.sync.any.pred"] = {vote<Any>, 3, Flow::kCollective};
  table["vote.sync.all.pred"] = {vote<std::equal_to<Mask>>, 3, Flow::kCollective};
  table["bar.warp.sync"] = {synchronise_warp, 1, Flow::kCollective};
  table["ldmatrix.sync.aligned.m8n8.x4.shared.b16"] = {load_matrices, 5, Flow::kCollective};
  table["mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"] = Product<F16, 8>::kOperation;
  table["mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"] = Product<F16, 16>::kOperation;
  table["mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"] = Product<Bf16, 16>::kOperation;
  table["mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"] = Product<Tf32, 8>::kOperation;
}

}  // namespace simulator

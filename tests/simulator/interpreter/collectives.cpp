// Instructions that a whole warp runs together: shuffles, votes and the tensor cores'.
#include "interpreter/fragments.h"
#include "interpreter/halves.h"
#include "interpreter/warp.h"

namespace simulator {
namespace {

void require_everywhere(const Register& operand, uint32_t value, const char* otherwise) {
  for (int lane = 0; lane < kLanes; ++lane) {
    if (operand.get<uint32_t>(lane) != value) lacks(otherwise);
  }
}

void require_whole_warp(const Register& members) {
  require_everywhere(members, kAllLanes, "shuffles and votes among part of a warp");
}

// The operands are the result, whether its source was in range, the value, the source, the
// segments and the members.
template <class SourceOf>
void shuffle(Warp& warp, const Instruction& instruction, Mask) {
  require_everywhere(warp.operand(instruction, 4), kLanes - 1, "shuffles within segments");
  require_whole_warp(warp.operand(instruction, 5));
  const Register values = warp.operand(instruction, 2), sources = warp.operand(instruction, 3);
  for (int lane = 0; lane < kLanes; ++lane) {
    const int source = SourceOf{}(lane, sources.get<uint32_t>(lane) % kLanes);
    warp.operand(instruction, 0).set(lane, values.get<uint32_t>(source));
    warp.operand(instruction, 1).set(lane, true);
  }
}

void ballot(Warp& warp, const Instruction& instruction, Mask) {
  require_whole_warp(warp.operand(instruction, 2));
  const Mask votes = warp.operand(instruction, 1).true_lanes();
  for (int lane = 0; lane < kLanes; ++lane) warp.operand(instruction, 0).set(lane, votes);
}

void load_matrices(Warp& warp, const Instruction& instruction, Mask) {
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
  using Named = decltype([](int, int source) { return source; });
  table["shfl.sync.bfly.b32"] = {shuffle<std::bit_xor<int>>, 6, Flow::kCollective};
  table["shfl.sync.idx.b32"] = {shuffle<Named>, 6, Flow::kCollective};
  table["vote.sync.ballot.b32"] = {ballot, 3, Flow::kCollective};
  table["ldmatrix.sync.aligned.m8n8.x4.shared.b16"] = {load_matrices, 5, Flow::kCollective};
  table["mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"] = Product<F16, 8>::kOperation;
  table["mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"] = Product<F16, 16>::kOperation;
  table["mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"] = Product<Bf16, 16>::kOperation;
  table["mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"] = Product<Tf32, 8>::kOperation;
}

}  // namespace simulator

// Compares the simulator's fragment maps with the layouts in CuTe, NVIDIA's own description of the
// same instructions. It prints, for each map, its name, its cells and how many of them agree.
#include <cstdio>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

#include "interpreter/fragments.h"

namespace {

using namespace simulator::fragments;

template <class Agrees>
void compare(const char* instruction, const char* operand, int elements, Agrees agrees) {
  int agreeing = 0;
  for (int lane = 0; lane < 32; ++lane) {
    for (int element = 0; element < elements; ++element) agreeing += agrees(lane, element);
  }
  std::printf("%s.%s %d %d\n", instruction, operand, 32 * elements, agreeing);
}

// CuTe numbers a matrix's cells down its columns.
template <class Layout, class Map>
void compare_operand(const char* instruction, const char* operand, int rows, Map ours) {
  compare(instruction, operand, cute::size<1>(Layout{}), [&](int lane, int element) {
    const Cell cell = ours(lane, element);
    return cell.row + rows * cell.column == Layout{}(lane, element);
  });
}

template <class Instruction>
void compare_mma(const char* name, int per_word) {
  using Traits = cute::MMA_Traits<Instruction>;
  compare_operand<typename Traits::ALayout>(
      name, "a", 16, [&](int lane, int element) { return in_a(lane, element, per_word); });
  compare_operand<typename Traits::BLayout>(
      name, "b", 8, [&](int lane, int element) { return in_b(lane, element, per_word); });
  compare_operand<typename Traits::CLayout>(name, "c", 16, in_c);
}

}  // namespace

int main() {
  compare_mma<cute::SM75_16x8x8_F32F16F16F32_TN>("m16n8k8.f16", 2);
  compare_mma<cute::SM80_16x8x16_F32F16F16F32_TN>("m16n8k16.f16", 2);
  compare_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>("m16n8k16.bf16", 2);
  compare_mma<cute::SM80_16x8x8_F32TF32TF32F32_TN>("m16n8k8.tf32", 1);

  // These layouts give a bit's number from its lane and its place in what that lane reads or gets.
  using Load = cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>;
  compare("ldmatrix", "x4", 4, [](int lane, int word) {
    const Cell source = in_loaded_rows(lane, word);
    return Load::SrcLayout{}(source.row, 32 * source.column) == Load::DstLayout{}(lane, 32 * word);
  });
}

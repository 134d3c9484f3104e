// Which lane holds which element in the tensor cores' instructions. cute_maps.cpp checks each map
// against CuTe's.
#pragma once

namespace simulator::fragments {

struct Cell {
  int row, column;
};

// In mma, D (16 x 8) = A (16 x K) times the transpose of B (8 x K), plus C. A register of A or B
// holds `per_word` elements, which are counted through the lane's registers in order.
constexpr Cell in_a(int lane, int element, int per_word) {
  const int word = element / per_word;
  return {lane / 4 + word % 2 * 8, (lane % 4 + word / 2 * 4) * per_word + element % per_word};
}

constexpr Cell in_b(int lane, int element, int per_word) {
  return {lane / 4, (lane % 4 + element / per_word * 4) * per_word + element % per_word};
}

constexpr Cell in_c(int lane, int element) {
  return {lane / 4 + element / 2 * 8, lane % 4 * 2 + element % 2};
}

// In ldmatrix, lane r gives the address of row r, and a column is one of its four words.
constexpr Cell in_loaded_rows(int lane, int word) { return {word * 8 + lane / 4, lane % 4}; }

}  // namespace simulator::fragments

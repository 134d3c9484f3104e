// Turns matrices round through shared memory, so that both reads and writes are coalesced.
#pragma once

#include "common/cuda/device.cuh"

namespace opgraft::cuda {

constexpr int kTransposedSide = 64;

// The padding puts the elements of a column in different banks.
template <class Element>
using TransposedTile = Element[kTransposedSide][kTransposedSide + 4 / sizeof(Element)];

template <class Element>
__global__ void __launch_bounds__(kThreads)
    transpose_tiles(const Element* __restrict__ from, Element* __restrict__ to, int64_t rows,
                    int64_t columns, Divider tiles_down, Divider tiles_across) {
  constexpr int kSide = kTransposedSide, kStep = kThreads / kSide;
  auto& tile = shared<TransposedTile<Element>>();
  const auto [strip, across] = tiles_across(blockIdx.x);
  const auto [matrix, down] = tiles_down(strip);
  const int64_t start = matrix * rows * columns, row = down * kSide, column = across * kSide;
  const int lane = threadIdx.x % kSide, first = threadIdx.x / kSide;
#pragma unroll
  for (int i = first; i < first + kSide; i += kStep) {
    if (row + i < rows && column + lane < columns)
      tile[i][lane] = from[start + (row + i) * columns + column + lane];
  }
  __syncthreads();
#pragma unroll
  for (int i = first; i < first + kSide; i += kStep) {
    if (column + i < columns && row + lane < rows)
      to[start + (column + i) * rows + row + lane] = tile[lane][i];
  }
}

// [count, rows, columns] to [count, columns, rows].
template <class T>
void transpose_matrices(const Call& call, const T* from, int64_t count, int64_t rows,
                        int64_t columns, T* to) {
  using Element = Bits<sizeof(T)>;
  const int64_t down = ceil_div(rows, kTransposedSide), across = ceil_div(columns, kTransposedSide);
  launch(call, transpose_tiles<Element>, count * down * across, sizeof(TransposedTile<Element>),
         reinterpret_cast<const Element*>(from), reinterpret_cast<Element*>(to), rows, columns,
         Divider(down), Divider(across));
}

}  // namespace opgraft::cuda

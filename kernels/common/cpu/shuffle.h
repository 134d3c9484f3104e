// Moves between the lanes of vectors.
#pragma once

#include <utility>

#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"

namespace opgraft::OPGRAFT_ISA {

template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(V{}[0]);

// Lane i of the result is lane Pattern::at(i) of a and b side by side.
template <class Pattern, class V, int... i>
OPGRAFT_INLINE V shuffle(V a, V b, std::integer_sequence<int, i...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::at(i, kLanesOf<V>)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pattern::at(i, kLanesOf<V>)...});
#endif
}

template <class Pattern, class V>
OPGRAFT_INLINE V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanesOf<V>>{});
}

// Every second lane, from kFirst.
template <int kFirst>
struct Alternate {
  static constexpr int at(int i, int) { return 2 * i + kFirst; }
};

// Takes turns between the lower halves of a and b, or between the upper ones.
template <int kHalf>
struct Interleave {
  static constexpr int at(int i, int lanes) { return i % 2 * lanes + kHalf * lanes / 2 + i / 2; }
};

template <class V, int kCount>
OPGRAFT_INLINE void transpose(V (&rows)[kCount]) {
  static_assert(kCount == kLanesOf<V>);
#pragma GCC unroll 4
  for (int round = 1; round < kCount; round *= 2) {
    V mixed[kCount];
#pragma GCC unroll 8
    for (int i = 0; i < kCount / 2; ++i) {
      mixed[2 * i] = shuffle<Interleave<0>>(rows[i], rows[i + kCount / 2]);
      mixed[2 * i + 1] = shuffle<Interleave<1>>(rows[i], rows[i + kCount / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) rows[i] = mixed[i];
  }
}

// [count, rows, columns] to [count, columns, rows]. To is T, or its wide type.
template <class T, class To>
void transpose_matrices(const Call& call, const T* from, int64_t count, int64_t rows,
                        int64_t columns, To* to) {
  constexpr int kSide = kLanes<T>;
  const auto strips = [&](int64_t matrix, int64_t first, int64_t last) {
    const int64_t start = matrix * rows * columns;
    for_each_vector<T>(0, rows, [&](int64_t row, auto height) {
      for_each_vector<T>(
          first * kSide, std::min(last * kSide, columns), [&](int64_t column, auto width) {
            Vec<T> square[kSide];
#pragma GCC unroll 16
            for (int i = 0; i < kSide; ++i)
              square[i] = row + i < rows ? load(from + start + (row + i) * columns + column, width)
                                         : Vec<T>{};
            transpose(square);
#pragma GCC unroll 16
            for (int i = 0; i < kSide; ++i) {
              if (column + i < columns)
                store(to + start + (column + i) * rows + row, square[i], height);
            }
          });
    });
  };
  parallel_rows(call, count, ceil_div(columns, kSide), rows * kSide * sizeof(To), strips);
}

}  // namespace opgraft::OPGRAFT_ISA

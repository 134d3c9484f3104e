// Index arithmetic without the GPU's slow division.
#pragma once

#include <algorithm>

#include "common/cuda/intrinsics.cuh"
#include "common/portable.h"

namespace opgraft::cuda {

template <class Int>
struct Division {
  Int quotient, remainder;
};

// Divides non-negative numbers by a multiplication (Granlund and Montgomery's method).
template <class Int>
class DividerOf {
 public:
  explicit DividerOf(int64_t by) : divisor_(static_cast<Int>(by > 0 ? by : 1)) {
    using Huge = unsigned __int128;
    while ((Huge{1} << shift_) < Huge(divisor_)) ++shift_;
    magic_ =
        static_cast<Unsigned>((((Huge{1} << shift_) - divisor_) << 8 * sizeof(Int)) / divisor_ + 1);
  }

  OPGRAFT_PORTABLE Int divisor() const { return divisor_; }

  OPGRAFT_DEVICE Division<Int> operator()(Int number) const {
    Unsigned high;
    if constexpr (sizeof(Int) == 8) {
      high = __umul64hi(number, magic_);
    } else {
      high = __umulhi(number, magic_);
    }
    const Int quotient = static_cast<Int>((high + number) >> shift_);
    return {quotient, number - quotient * divisor_};
  }

 private:
  using Unsigned = std::make_unsigned_t<Int>;
  Int divisor_;
  Unsigned magic_;
  int shift_ = 0;
};

using Divider = DividerOf<int64_t>;
using Divider32 = DividerOf<int32_t>;

// Finds rows in a flat tensor that is cut into tiles: one 64-bit division for each tile, and 32-bit
// ones inside it. A tile meets at most two rows longer than itself, so those count as tile-sized.
class TiledRows {
 public:
  TiledRows(int64_t row_length, int tile)
      : length_(row_length), span_(std::min<int64_t>(row_length, tile)) {}

  struct Tile {
    int64_t first_row;
    int lead;
  };

  struct Place {
    int row;   // counted from the tile's first
    int left;  // items from here to the end of that row, or at least to the end of the tile
  };

  OPGRAFT_DEVICE Tile tile(int64_t start) const {
    const Division<int64_t> at = length_(start);
    const int64_t left = min(length_.divisor() - at.remainder, int64_t{span_.divisor()});
    return {at.quotient, span_.divisor() - static_cast<int>(left)};
  }

  OPGRAFT_DEVICE Place place(const Tile& tile, int offset) const {
    const Division<int> at = span_(tile.lead + offset);
    return {at.quotient, span_.divisor() - at.remainder};
  }

  int most_rows(int tile) const { return tile / span_.divisor() + 2; }

 private:
  Divider length_;
  Divider32 span_;
};

}  // namespace opgraft::cuda

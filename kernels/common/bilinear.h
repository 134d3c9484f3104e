// A bilinear sample of an image that is zero outside.
#pragma once

#include <cmath>

#include "common/portable.h"

namespace opgraft {

// Corners are numbered top left, top right, bottom left, bottom right.
constexpr int kCorners = 4;

// A sample's value, and its derivatives along y and x.
template <class V>
struct Slopes {
  V value, y, x;
};

template <class V>
struct Fractions {
  OPGRAFT_PORTABLE V weight(int corner) const {
    return (corner / 2 ? down : 1 - down) * (corner % 2 ? across : 1 - across);
  }

  template <class W>
  OPGRAFT_PORTABLE Slopes<W> slopes(const W (&at)[kCorners]) const {
    const W top = (1 - across) * at[0] + across * at[1];
    const W bottom = (1 - across) * at[2] + across * at[3];
    return {(1 - down) * top + down * bottom, bottom - top,
            (1 - down) * (at[1] - at[0]) + down * (at[3] - at[2])};
  }

  V down, across;
};

// Moves NaN, and whatever is far off, to just outside the image.
template <class V>
OPGRAFT_PORTABLE V bring_near(V position, V size) {
  position = position > -2 ? position : V{} - 2;
  return position < size ? position : size;
}

template <class Real>
class Sample : public Fractions<Real> {
 public:
  Sample() = default;
  OPGRAFT_PORTABLE Sample(Real y, Real x, int height, int width) : height_(height), width_(width) {
    y = bring_near<Real>(y, height), x = bring_near<Real>(x, width);
    const Real top = std::floor(y), left = std::floor(x);
    this->down = y - top, this->across = x - left;
    top_ = static_cast<int>(top), left_ = static_cast<int>(left);
  }

  OPGRAFT_PORTABLE bool inside(int corner) const {
    return top_ + corner / 2 < height_ && left_ + corner % 2 < width_;
  }
  // For a corner that is outside, this wraps round.
  OPGRAFT_PORTABLE unsigned pixel(int corner) const {
    return (top_ + corner / 2) * width_ + left_ + corner % 2;
  }

 private:
  unsigned height_, width_, top_, left_;  // -1 wraps round, past the far side
};

}  // namespace opgraft

// A bilinear sample as the RoI operators take it. Up to one pixel outside the image it has the
// value at the edge, and further out it is zero.
#pragma once

#include "common/bilinear.h"

namespace opgraft {

// The two rows, or columns, on either side of a position. NaN is outside.
template <class Real>
struct Between {
  OPGRAFT_PORTABLE Between(Real position, int size)
      : inside(position >= -1 && position <= size), clamped(position < 0) {
    position = !(position > 0) ? 0 : position < size - 1 ? position : size - 1;
    low = static_cast<int>(position);
    high = low + (low < size - 1);
    fraction = position - low;
  }

  bool inside, clamped;  // past the far edge, low and high are one anyway
  int low, high;
  Real fraction;
};

template <class Real>
struct Point {
  Real y, x;
};

template <class Real>
class ClampedSample : public Fractions<Real> {
 public:
  OPGRAFT_PORTABLE ClampedSample(Point<Real> at, int height, int width)
      : y_(at.y, height), x_(at.x, width), width_(width) {
    this->down = y_.fraction, this->across = x_.fraction;
  }

  OPGRAFT_PORTABLE bool inside() const { return y_.inside && x_.inside; }
  OPGRAFT_PORTABLE int pixel(int corner) const {
    return (corner / 2 ? y_.high : y_.low) * width_ + (corner % 2 ? x_.high : x_.low);
  }
  // The sample's derivatives by its position, from the values at its corners.
  OPGRAFT_PORTABLE Point<Real> gradient(const Real (&at)[kCorners]) const {
    const Slopes<Real> slopes = this->slopes(at);
    return {y_.clamped ? 0 : slopes.y, x_.clamped ? 0 : slopes.x};
  }
  // Calls fn(pixel, weight) for each corner, unless the sample is outside.
  template <class Fn>
  OPGRAFT_PORTABLE void for_each_corner(Fn fn) const {
    for (int k = 0; k < kCorners && inside(); ++k) fn(pixel(k), this->weight(k));
  }

 private:
  Between<Real> y_, x_;
  int width_;
};

}  // namespace opgraft

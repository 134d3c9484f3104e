// RoI pool cuts each box into bins, and gives the largest pixel that each bin touches. Forward, the
// kernels read channels last, and are bound by the bandwidth of the caches.
#pragma once

#include <cmath>

#include "common/planes.h"

namespace opgraft {

OPGRAFT_DECLARE_KERNELS(roi_pool)
OPGRAFT_DECLARE_KERNELS(roi_pool_backward)

namespace pool {

enum Input { kInput, kBoxes };
enum Output { kOutput, kArgmax };
enum BackwardInput { kGradOutput, kGradBoxes, kGradArgmax, kLike };

constexpr int kFields = 5;
constexpr int kNowhere = -1;  // the argmax of a bin that holds no pixel

// The pixels in [first, last).
struct Span {
  int first, last;
};

// A box along one axis, which includes its last pixel. The multiply-adds are explicit, so that
// every device and instruction set rounds a bound to the same pixel.
template <class Real>
class Side {
 public:
  OPGRAFT_PORTABLE Side(Real first, Real last, Real scale, int bins, int size)
      : start_(first * scale), step_(std::fma(last + 1, scale, -start_) / bins), size_(size) {}

  OPGRAFT_PORTABLE bool finite() const { return step_ * 0 == 0; }
  OPGRAFT_PORTABLE Span span(int bin) const {
    if (!(step_ > 0)) return {0, 0};
    return {clamp(std::floor(bound(bin))), clamp(std::ceil(bound(bin + 1)))};
  }

 private:
  OPGRAFT_PORTABLE Real bound(int bin) const {
    return std::fma(static_cast<Real>(bin), step_, start_);
  }
  OPGRAFT_PORTABLE int clamp(Real x) const {
    return x > size_ ? size_ : x > 0 ? static_cast<int>(x) : 0;
  }

  Real start_, step_;
  int size_;
};

// The image that a box's first field names, or kNowhere.
template <class Real>
OPGRAFT_PORTABLE int64_t image_of(Real field, int64_t images) {
  return field > -1 && field < images ? static_cast<int64_t>(field) : kNowhere;
}

template <class Real>
struct Region {
  OPGRAFT_PORTABLE bool finite() const { return rows.finite() && columns.finite(); }

  int64_t image;
  Side<Real> rows, columns;
};

template <class T>
struct Job {
  using Real = Wide<T>;

  explicit Job(const Call& call)
      : map(call.problem, kInput),
        boxes(call, kBoxes),
        count(call.problem.in[kBoxes][0]),
        height(static_cast<int>(call.problem.attrs.integer("output_height"))),
        width(static_cast<int>(call.problem.attrs.integer("output_width"))),
        scale(static_cast<Real>(call.problem.attrs.real("spatial_scale"))),
        output{call.out<T>(kOutput), map.channels, height * width, map.channels_last},
        argmax{call.out<int32_t>(kArgmax), map.channels, height * width, false} {}

  // `read(reals, i)` is the device's own function.
  template <class Read>
  OPGRAFT_PORTABLE Region<Real> region(int64_t box, Read read) const {
    const auto field = [&](int i) { return read(boxes, box * kFields + i); };
    return {image_of(field(0), map.images),
            {field(2), field(4), scale, height, map.height},
            {field(1), field(3), scale, width, map.width}};
  }

  FeatureMap map;
  Reals<T> boxes;
  int64_t count;
  int height, width;
  Real scale;
  Planes<T> output;
  Planes<int32_t> argmax;
};

template <class T>
struct Gradient {
  explicit Gradient(const Call& call)
      : grad(call.in<T>(kGradOutput)),
        boxes(call, kGradBoxes),
        argmax(call, kGradArgmax),
        sums(call.out<Wide<T>>(0)),
        count(call.problem.in[kGradOutput][0]),
        channels(call.problem.in[kGradOutput][1]),
        bins(call.problem.in[kGradOutput].count(2)),
        images(call.problem.out[0][0]),
        pixels(call.problem.out[0].count(2)) {}

  const T* grad;
  Reals<T> boxes;
  Integers argmax;
  Wide<T>* sums;
  int64_t count, channels, bins, images, pixels;
};

}  // namespace pool
}  // namespace opgraft

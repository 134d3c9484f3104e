// Each pixel has a rotated box, and gains the samples at its centre, and perhaps at its corners.
// The kernels are bound by the bandwidth of the caches.
#pragma once

#include "common/angles.h"
#include "common/clamped_sample.h"
#include "common/planes.h"

namespace opgraft {

OPGRAFT_DECLARE_KERNELS(rotated_feature_align)
OPGRAFT_DECLARE_KERNELS(rotated_feature_align_backward)

namespace refinement {

enum Input { kFeatures, kBoxes };  // the gradient's first input has the features' shape

constexpr int kFields = 5;

template <class T>
struct Job {
  using Real = Wide<T>;

  explicit Job(const Call& call)
      : map(call.problem, kFeatures),
        boxes(call, kBoxes),
        scale(static_cast<Real>(call.problem.attrs.real("spatial_scale"))),
        corners(call.problem.attrs.integer("points") > 1) {}

  // Calls fn with each point of a pixel's box. `field(i)` reads element i of the boxes.
  template <class Field, class Fn>
  OPGRAFT_PORTABLE void for_each_point(int64_t image, int pixel, Field field, Fn fn) const {
    const int64_t first = (image * map.pixels() + pixel) * kFields;
    const Real y = field(first) * scale, x = field(first + 1) * scale;
    fn(Point<Real>{y, x});
    if (!corners) return;
    const Real w = field(first + 2) * scale / 2, h = field(first + 3) * scale / 2;
    Real sin, cos;
    sine_and_cosine<Real>(field(first + 4), sin, cos);
    for (int k = 0; k < kCorners; ++k) {
      const Real along = k % 2 ? w : -w, across = k / 2 ? h : -h;
      fn(Point<Real>{y + along * sin + across * cos, x + along * cos - across * sin});
    }
  }

  Planes<T> output(const Call& call) const {
    return {call.out<T>(0), map.channels, map.pixels(), map.channels_last};
  }

  FeatureMap map;
  Reals<T> boxes;
  Real scale;
  bool corners;
};

}  // namespace refinement
}  // namespace opgraft

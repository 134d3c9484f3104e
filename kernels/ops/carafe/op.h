// CARAFE enlarges a feature map by `scale`. Each output pixel has its own weights, the masks, for
// the kernel_size x kernel_size input pixels around the one that it lies in.
//
// Its gradient by the features is a weighted sum of pixels too, so nothing is added with atomics.
// The kernels are bound by the bandwidth of the caches.
#pragma once

#include "common/planes.h"

namespace opgraft {

OPGRAFT_DECLARE_KERNELS(carafe)
OPGRAFT_DECLARE_KERNELS(carafe_backward)

namespace reassembly {

enum Input { kFeatures, kMasks, kGradOutput };
enum Output { kGradFeatures, kGradMasks };

struct Geometry {
  explicit Geometry(const Problem& problem)
      : small(problem, kFeatures),
        large(small),
        groups(problem.attrs.integer("groups")),
        size(static_cast<int>(problem.attrs.integer("kernel_size"))),
        scale(static_cast<int>(problem.attrs.integer("scale_factor"))) {
    large.height *= scale, large.width *= scale;
  }

  OPGRAFT_PORTABLE int64_t group_size() const { return small.channels / groups; }
  // Of the masks, for a tap of an output pixel. `item` counts the groups of every image.
  OPGRAFT_PORTABLE int64_t mask(int64_t item, int tap, int pixel) const {
    return (item * size * size + tap) * large.pixels() + pixel;
  }

  // Calls fn(tap, input pixel) for each tap of an output pixel, with -1 for one that is outside.
  template <class Fn>
  OPGRAFT_PORTABLE void for_each_source(int pixel, Fn fn) const {
    const int top = pixel / large.width / scale - size / 2;
    const int left = pixel % large.width / scale - size / 2;
    for (int y = top, tap = 0; y < top + size; ++y) {
      for (int x = left; x < left + size; ++x) fn(tap++, holds(y, x) ? y * small.width + x : -1);
    }
  }

  // Calls fn(tap, output pixel) for each tap that reads an input pixel.
  template <class Fn>
  OPGRAFT_PORTABLE void for_each_reader(int pixel, Fn fn) const {
    const int bottom = pixel / small.width + size / 2, right = pixel % small.width + size / 2;
    for (int y = bottom, tap = 0; y > bottom - size; --y) {
      for (int x = right; x > right - size; --x, ++tap) {
        for (int i = 0; i < scale && holds(y, x); ++i) {
          for (int j = 0; j < scale; ++j) fn(tap, (y * scale + i) * large.width + x * scale + j);
        }
      }
    }
  }

  FeatureMap small, large;
  int64_t groups;
  int size, scale;

 private:
  OPGRAFT_PORTABLE bool holds(int y, int x) const {
    return y >= 0 && y < small.height && x >= 0 && x < small.width;
  }
};

// The forward pass, or with kBack its transpose, which is the gradient by the features.
template <class T, bool kBack>
struct Blend {
  // `from` has channels last.
  Blend(const Call& call, const T* from)
      : g(call.problem),
        from(from),
        masks(call.in<T>(kMasks)),
        out{call.out<T>(0), g.small.channels, (kBack ? g.small : g.large).pixels(),
            g.small.channels_last} {}

  OPGRAFT_PORTABLE Pixels<const T> image(int64_t index) const {
    return kBack ? g.large.image(from, index) : g.small.image(from, index);
  }

  // Calls fn(pixel of `from`, its mask) for each term of a pixel of `out`.
  template <class Fn>
  OPGRAFT_PORTABLE void for_each_term(int64_t item, int pixel, Fn fn) const {
    if constexpr (kBack) {
      g.for_each_reader(pixel,
                        [&](int tap, int reader) { fn(reader, masks[g.mask(item, tap, reader)]); });
    } else {
      g.for_each_source(pixel, [&](int tap, int source) {
        if (source >= 0) fn(source, masks[g.mask(item, tap, pixel)]);
      });
    }
  }

  Geometry g;
  const T *from, *masks;
  Planes<T> out;
};

}  // namespace reassembly
}  // namespace opgraft

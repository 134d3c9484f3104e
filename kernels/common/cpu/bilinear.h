// The gradients of a bilinear sample of a run of channels. `stride` is from pixel to pixel.
#pragma once

#include "common/bilinear.h"
#include "common/cpu/simd.h"

namespace opgraft::OPGRAFT_ISA {

// The sample's slopes, summed over the channels against `grad`. Also calls each(channel, values,
// lanes) on the sample itself.
template <class T, class Each>
OPGRAFT_INLINE Slopes<Wide<T>> weigh_slopes(const Sample<Wide<T>>& sample, const T* image,
                                            int64_t stride, const T* grad, int64_t channels,
                                            Each each) {
  Slopes<Vec<T>> sum = {};
  for_each_vector<T>(0, channels, [&](int64_t c, auto lanes) {
    Vec<T> at[kCorners];
#pragma GCC unroll 4
    for (int k = 0; k < kCorners; ++k)
      at[k] = sample.inside(k) ? load(image + sample.pixel(k) * stride + c, lanes) : Vec<T>{};
    const Slopes<Vec<T>> slopes = sample.slopes(at);
    const Vec<T> g = load(grad + c, lanes);
    sum = {sum.value + g * slopes.value, sum.y + g * slopes.y, sum.x + g * slopes.x};
    each(c, slopes.value, lanes);
  });
  return {sum_lanes(sum.value), sum_lanes(sum.y), sum_lanes(sum.x)};
}

// Adds scale * grad to the sample's corners.
template <class T>
OPGRAFT_INLINE void spread(const Sample<Wide<T>>& sample, Wide<T> scale, Wide<T>* grad_image,
                           int64_t stride, const T* grad, int64_t channels) {
#pragma GCC unroll 4
  for (int k = 0; k < kCorners; ++k) {
    if (!sample.inside(k)) continue;
    Wide<T>* to = grad_image + sample.pixel(k) * stride;
    const Wide<T> weight = scale * sample.weight(k);
    for_each_vector<T>(0, channels, [&](int64_t c, auto lanes) {
      store(to + c, load(to + c, lanes) + weight * load(grad + c, lanes), lanes);
    });
  }
}

}  // namespace opgraft::OPGRAFT_ISA

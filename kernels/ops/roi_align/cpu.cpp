// Forward, a task takes one box. Backward, it takes some channels of one image, so that no two add
// to the same place.
#include "common/cpu/planes.h"
#include "ops/roi_align/op.h"

namespace opgraft::OPGRAFT_ISA {
namespace {

using namespace roi;

constexpr auto kRead = [](const auto& reals, int64_t i) { return read(reals, i); };

template <class T, class Element>
void check_boxes(const Pooling<T, Element>& pooling) {
  for (int64_t box = 0; box < pooling.count; ++box) {
    const State state = pooling.region(box, kRead).state;
    if (state == State::kNoSuchImage) {
      fail(Fault::kIndex, "expected each box to name one of the ", pooling.images, " images, got ",
           read(pooling.boxes, box * (pooling.rotated ? kRotatedFields : kPlainFields)), " in box ",
           box);
    }
    require(state != State::kTooManySamples, "expected at most ", kMaxSamples,
            " samples along a side of a bin, but box ", box, " needs more; set sampling_ratio");
  }
}

// The rows or the columns of a bin, each once. Samples that share one add up their weights.
template <class Real>
class Lines {
 public:
  void find(const Side<Real>& side, int bin, int size) {
    count_ = 0;
    for (int sample = 0; sample < side.samples; ++sample) {
      const Between<Real> at(side.at(bin, sample), size);
      if (!at.inside) continue;
      add(at.low, 1 - at.fraction);
      add(at.high, at.fraction);
    }
  }
  const Tap<Real>* begin() const { return taps_; }
  const Tap<Real>* end() const { return taps_ + count_; }

 private:
  void add(int index, Real weight) {
    for (int i = count_ - 1; i >= 0 && i >= count_ - 2; --i) {
      if (taps_[i].index == index) return void(taps_[i].weight += weight);
    }
    taps_[count_++] = {index, weight};
  }

  int count_ = 0;
  Tap<Real> taps_[2 * kMaxSamples];
};

// The pixels whose weighted sum is the mean of a bin. An upright box has far fewer than four for
// each sample, as its weights are products of one for the row and one for the column.
template <class T, class Element>
class BinTaps {
 public:
  using Real = Wide<T>;

  BinTaps(const Pooling<T, Element>& pooling, int64_t box)
      : region(pooling.region(box, kRead)),
        image(pooling.image(region)),
        pooling_(pooling),
        box_(box) {}

  template <class Fn>
  OPGRAFT_INLINE void for_each(int bin, Fn fn) {
    const int row = bin / pooling_.width, column = bin % pooling_.width;
    const Real share = region.share();
    if (pooling_.rotated) {
      return region.for_each_point(row, column, [&](Point<Real> point) {
        ClampedSample<Real>(point, image.height, image.width)
            .for_each_corner([&](int pixel, Real weight) { fn(pixel, share * weight); });
      });
    }
    const Region<Real> moved = pooling_.moved(region, box_, bin, kRead);
    if (row != row_ || pooling_.deformable) rows_.find(moved.rows, row, image.height);
    row_ = row;
    columns_.find(moved.columns, column, image.width);
    for (const Tap<Real>& y : rows_) {
      for (const Tap<Real>& x : columns_)
        fn(y.index * image.width + x.index, share * y.weight * x.weight);
    }
  }

  const Region<Real> region;
  const Pixels<Element> image;

 private:
  const Pooling<T, Element>& pooling_;
  int64_t box_;
  int row_ = -1;
  Lines<Real> rows_, columns_;
};

// Calls found(channel, largest, y, x, lanes) for each vector of channels.
template <class T, class Found>
OPGRAFT_INLINE void max_of_bin(const Pixels<const T>& image, int64_t channels,
                               const Region<Wide<T>>& region, int row, int column, Found found) {
  for_each_vector<T>(0, channels, [&](int64_t c, auto lanes) {
    Vec<T> best = {}, y = splat<Wide<T>>(kNowhere), x = y;
    bool first = true;
    region.for_each_point(row, column, [&](Point<Wide<T>> point) {
      Vec<T> value = {};
      ClampedSample<Wide<T>>(point, image.height, image.width)
          .for_each_corner([&](int pixel, Wide<T> weight) {
            value += weight * load(image.at(pixel) + c, lanes);
          });
      auto wins = beats(value, best);
      if (std::exchange(first, false)) wins |= ~wins;
      best = wins ? value : best, y = wins ? splat(point.y) : y, x = wins ? splat(point.x) : x;
    });
    found(c, best, y, x, lanes);
  });
}

template <class T>
Pooling<T, const T> pooling_of_features(const Call& call) {
  Workspace space(call.workspace);
  const Pooling<T, const T> pooling(call, channels_of_levels(call), [&](int, int input) {
    return with_channels_last<T>(call, input, space);
  });
  check_boxes(pooling);
  return pooling;
}

template <class T>
void forward(const Call& call) {
  const auto pooling = pooling_of_features<T>(call);
  const Planes<T> out = output_of(call, pooling);
  const bool max = takes_max(call);
  parallel_for(call, pooling.count, [&](int64_t box) {
    BinTaps<T, const T> taps(pooling, box);
    const auto compute = [&](int bin, int64_t first, int count, Wide<T>* results) {
      const Pixels<const T> image = taps.image.from(first);
      if (taps.region.state != State::kGood) {
        std::fill_n(results, count, NAN);
      } else if (max) {
        max_of_bin(image, count, taps.region, bin / pooling.width, bin % pooling.width,
                   [&](int64_t c, Vec<T> best, Vec<T>, Vec<T>, auto) { store(results + c, best); });
      } else {
        sum_taps(image, count, results, [&](auto fn) { taps.for_each(bin, fn); });
      }
    };
    write_pixels(out, box, {0, pooling.channels}, {0, pooling.bins()}, compute);
  });
}

template <class T>
void argmax(const Call& call) {
  const auto pooling = pooling_of_features<T>(call);
  const int64_t half = call.problem.out[0].count(1);
  parallel_for(call, pooling.count, [&](int64_t box) {
    const Region<Wide<T>> region = pooling.region(box, kRead);
    for (int bin = 0; bin < pooling.bins(); ++bin) {
      Wide<T>* to = call.out<Wide<T>>(0) + (box * pooling.bins() + bin) * pooling.channels;
      max_of_bin(pooling.image(region), pooling.channels, region, bin / pooling.width,
                 bin % pooling.width, [&](int64_t c, Vec<T>, Vec<T> y, Vec<T> x, auto lanes) {
                   store(to + c, y, lanes), store(to + half + c, x, lanes);
                 });
    }
  });
}

template <class T>
void spread_max(const Pixels<Wide<T>>& image, int channels, const Wide<T>* y, const Wide<T>* x,
                const T* grad) {
  for (int c = 0; c < channels; ++c) {
    ClampedSample<Wide<T>>({y[c], x[c]}, image.height, image.width)
        .for_each_corner(
            [&](int pixel, Wide<T> weight) { image.at(pixel)[c] += weight * to_wide(grad[c]); });
  }
}

// The gradients of the levels, which are the first outputs. `winners` is null for a mean.
template <class T>
void backward(const Call& call, int grad_input, const Wide<T>* winners) {
  const Spec& spec = call.problem.in[grad_input];
  const Pooling<T, Wide<T>> pooling(call, spec[3], [&](int level, int) {
    fill_zeros(call, call.outputs[level], call.problem.out[level].bytes());
    return call.out<Wide<T>>(level);
  });
  check_boxes(pooling);
  const T* grad = call.in<T>(grad_input);
  const int64_t half = spec.count();
  parallel_runs(
      call, pooling.images, pooling.channels, [&](int64_t index, int64_t first, int count) {
        for (int64_t box = 0; box < pooling.count; ++box) {
          BinTaps<T, Wide<T>> taps(pooling, box);
          if (taps.region.state != State::kGood || taps.region.image != index) continue;
          const Pixels<Wide<T>> image = taps.image.from(first);
          for (int bin = 0; bin < pooling.bins(); ++bin) {
            const int64_t at = (box * pooling.bins() + bin) * pooling.channels + first;
            if (winners) {
              spread_max(image, count, winners + at, winners + half + at, grad + at);
            } else {
              spread_taps(image, count, grad + at, [&](auto fn) { taps.for_each(bin, fn); });
            }
          }
        }
      });
}

template <class T>
void offsets_backward(const Call& call) {
  const auto pooling = pooling_of_features<T>(call);
  parallel_for(call, pooling.count, [&](int64_t box) {
    const Region<Wide<T>> region = pooling.region(box, kRead);
    for (int bin = 0; bin < pooling.bins(); ++bin) {
      const T* grad = call.in<T>(kDeformedGrad) + (box * pooling.bins() + bin) * pooling.channels;
      const Point<Wide<T>> found = pooling.offset_gradient(
          region, box, bin, kRead,
          [&](const T* pixel) { return dot(pixel, grad, pooling.channels); });
      Wide<T>* to = call.out<Wide<T>>(1) + 2 * box * pooling.bins() + bin;
      to[0] = found.x, to[pooling.bins()] = found.y;
    }
  });
}

}  // namespace

void roi_align(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&](auto type) { forward<decltype(type)>(call); });
}

void roi_align_argmax(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&](auto type) { argmax<decltype(type)>(call); });
}

void roi_align_backward(const Call& call) {
  with_cpu_type(call.problem.data_type(),
                [&]<class T>(T) { backward<T>(call, kGradOutput, call.in<Wide<T>>(kArgmax)); });
}

void deform_roi_pool_backward(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&]<class T>(T) {
    backward<T>(call, kDeformedGrad, nullptr);
    offsets_backward<T>(call);
  });
}

}  // namespace opgraft::OPGRAFT_ISA

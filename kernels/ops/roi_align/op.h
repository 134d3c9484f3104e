// RoI align cuts each box into bins, and gives each bin the mean or the largest of a grid of
// bilinear samples. The plain, rotated and pyramid operators share these kernels: a plain box has
// an angle of 0, and a single feature map is a pyramid of one level. Deformable RoI pool also moves
// each bin by an offset.
//
// The kernels are bound by the bandwidth of the caches.
#pragma once

#include "common/angles.h"
#include "common/clamped_sample.h"
#include "common/planes.h"

namespace opgraft {

OPGRAFT_DECLARE_KERNELS(roi_align)
OPGRAFT_DECLARE_KERNELS(roi_align_argmax)
OPGRAFT_DECLARE_KERNELS(roi_align_backward)
OPGRAFT_DECLARE_KERNELS(deform_roi_pool_backward)

namespace roi {

constexpr int kMaxLevels = 8;
constexpr int kMaxSamples = 2048;  // along each side of a bin
constexpr int kPlainFields = 5, kRotatedFields = 6;
constexpr float kNowhere = -2;  // the argmax of a bin that has no samples

enum BackwardInput { kGradOutput, kGradBoxes, kArgmax, kLike };
enum DeformableInput { kInput, kBoxes, kOffset, kDeformedGrad };

inline bool has_attr(const Op& op, std::string_view name) {
  return std::any_of(op.attrs.begin(), op.attrs.end(),
                     [=](const Attr& attr) { return name == attr.name; });
}

// Where an operator has its boxes, and its levels.
struct Inputs {
  explicit Inputs(const Problem& problem)
      : pyramid(problem.op->inputs.back().list),
        boxes(problem.op->inputs[0].role == Role::kData),
        first_level(pyramid ? static_cast<int>(problem.op->inputs.size()) - 1 : 0),
        levels(pyramid ? static_cast<int>(problem.in.size()) - first_level : 1) {}

  bool pyramid;
  int boxes, first_level, levels;
};

// The samples of a box along one of its sides.
template <class Real>
struct Side {
  OPGRAFT_PORTABLE Real at(int bin, int sample) const {
    const Real spread = (sample + Real{0.5}) * bin_size;
#ifdef __CUDA_ARCH__
    // The same rounded quotient, from a reciprocal that all samples share, and with no branch.
    const Real inverse = Real{1} / samples, guess = spread * inverse;
    return start + bin * bin_size + fma(fma(-guess, Real(samples), spread), inverse, guess);
#else
    return start + bin * bin_size + spread / samples;
#endif
  }

  Real start, length, bin_size;
  int samples;
};

enum class State { kGood, kNotFinite, kNoSuchImage, kTooManySamples };

// One box, in the pixels of its level. Unless it is good, it has no samples.
template <class Real>
struct Region {
  // Calls fn with each sample's position in a bin.
  template <class Fn>
  OPGRAFT_PORTABLE void for_each_point(int row, int column, Fn fn) const {
    for (int i = 0; i < rows.samples; ++i) {
      const Real down = rows.at(row, i);
      for (int j = 0; j < columns.samples; ++j) {
        const Real across = columns.at(column, j);
        fn(Point<Real>{origin.y + (across * sin + down * cos),
                       origin.x + (across * cos - down * sin)});
      }
    }
  }
  // What turns a sum over a bin into its mean.
  OPGRAFT_PORTABLE Real share() const {
    const int count = rows.samples * columns.samples;
    return Real{1} / (count > 0 ? count : 1);
  }

  State state = State::kGood;
  int level = 0;
  int64_t image = 0;
  Side<Real> rows = {}, columns = {};
  Point<Real> origin = {};
  Real sin = 0, cos = 1;
};

// Indexing by a variable would move a kernel's whole argument to local memory.
template <class Item>
OPGRAFT_PORTABLE Item pick(const Item (&items)[kMaxLevels], int index) {
  Item item = items[0];
  for (int i = 1; i < kMaxLevels; ++i) {
    if (i == index) item = items[i];
  }
  return item;
}

// `Element` is const data for the forward kernels, and the wide type for a gradient.
template <class T, class Element>
struct Pooling {
  using Real = Wide<T>;

  // `data(level, input)` gives each level's elements, with channels last.
  template <class Data>
  Pooling(const Call& call, int64_t channels, Data data)
      : Pooling(call, Inputs(call.problem), channels, data) {}

  OPGRAFT_PORTABLE int bins() const { return height * width; }

  OPGRAFT_PORTABLE Pixels<Element> image(const Region<Real>& region) const {
    Pixels<Element> level = pick(levels, region.level);
    level.data += region.image * level.height * level.width * channels;
#ifdef __CUDA_ARCH__
    __builtin_assume(__isGlobal(level.data));  // which the compiler loses sight of in `pick`
#endif
    return level;
  }

  // A box as one of its bins sees it. `read(reals, i)` is the device's own function.
  template <class Read>
  OPGRAFT_PORTABLE Region<Real> moved(Region<Real> r, int64_t box, int bin, Read read) const {
    if (!deformable) return r;
    r.columns.start += gamma * r.columns.length * read(offsets, 2 * box * bins() + bin);
    r.rows.start += gamma * r.rows.length * read(offsets, (2 * box + 1) * bins() + bin);
    return r;
  }

  // Of one bin's offset. `dot(pixel)` multiplies a pixel's channels by those of the bin's gradient.
  template <class Read, class Dot>
  OPGRAFT_PORTABLE Point<Real> offset_gradient(const Region<Real>& r, int64_t box, int bin,
                                               Read read, Dot dot) const {
    const Pixels<Element> pixels = image(r);
    Point<Real> sum = {};
    moved(r, box, bin, read).for_each_point(bin / width, bin % width, [&](Point<Real> point) {
      const ClampedSample<Real> sample(point, pixels.height, pixels.width);
      if (!sample.inside()) return;
      const auto at = [&](int corner) { return dot(pixels.at(sample.pixel(corner))); };
      const Point<Real> slope = sample.gradient({at(0), at(1), at(2), at(3)});
      sum = {sum.y + slope.y, sum.x + slope.x};
    });
    return {sum.y * gamma * r.rows.length * r.share(),
            sum.x * gamma * r.columns.length * r.share()};
  }

  template <class Read>
  OPGRAFT_PORTABLE Region<Real> region(int64_t box, Read read) const {
    const auto field = [&](int64_t i) { return read(boxes, i); };
    const int64_t first = box * (rotated ? kRotatedFields : kPlainFields);
    const Real image = field(first), angle = rotated ? field(first + 5) : 0;
    Real a = field(first + 1), b = field(first + 2), c = field(first + 3), d = field(first + 4);
    Real w = rotated ? c : c - a, h = rotated ? d : d - b;

    Region<Real> r;
    const Real size = std::sqrt(w * h) / finest_scale + Real{1e-6};
    for (int l = 1; l < level_count; ++l) r.level += size >= (1 << l);
    const Real scale = pick(scales, r.level), shift = aligned ? Real{0.5} : 0;
    w *= box_scale, h *= box_scale;
    if (rotated) {
      r.origin = {b * scale - shift, a * scale - shift};
      w *= scale, h *= scale;
    } else {
      if (box_scale != 1) {
        const Real x = (a + c) / 2, y = (b + d) / 2;
        a = x - w / 2, b = y - h / 2, c = x + w / 2, d = y + h / 2;
      }
      r.rows.start = b * scale - shift, r.columns.start = a * scale - shift;
      w = c * scale - shift - r.columns.start, h = d * scale - shift - r.rows.start;
    }
    if (image * 0 + angle * 0 + r.origin.y * 0 + r.origin.x * 0 + w * 0 + h * 0 != 0)
      return {State::kNotFinite};
    if (!(image > -1 && image < images)) return {State::kNoSuchImage};
    r.image = static_cast<int64_t>(image);

    if (!aligned) w = w < 1 ? 1 : w, h = h < 1 ? 1 : h;
    if (rotated) {
      r.rows.start = -h / 2, r.columns.start = -w / 2;
      sine_and_cosine<Real>(clockwise ? angle : -angle, r.sin, r.cos);
    }
    if (!divide(h, height, r.rows) || !divide(w, width, r.columns)) return {State::kTooManySamples};
    return r;
  }

  Reals<T> boxes, offsets;
  Pixels<Element> levels[kMaxLevels] = {};
  Real scales[kMaxLevels] = {}, finest_scale = 1, box_scale = 1, gamma = 0;
  int64_t count, images, channels;
  int height, width, sampling_ratio, level_count;
  bool deformable, rotated, aligned, clockwise;

 private:
  template <class Data>
  Pooling(const Call& call, const Inputs& inputs, int64_t channels, Data data)
      : boxes(call, inputs.boxes), offsets(boxes), channels(channels), level_count(inputs.levels) {
    const Problem& problem = call.problem;
    const Attrs& attrs = problem.attrs;
    count = problem.in[inputs.boxes][0];
    images = problem.in[inputs.first_level][0];
    height = static_cast<int>(attrs.integer("output_height"));
    width = static_cast<int>(attrs.integer("output_width"));
    sampling_ratio = static_cast<int>(attrs.integer("sampling_ratio"));
    deformable = has_attr(*problem.op, "gamma");
    rotated = problem.in[inputs.boxes][1] == kRotatedFields;
    aligned = deformable || attrs.integer("aligned");
    clockwise = rotated && attrs.integer("clockwise");
    if (deformable) offsets = {call, kOffset}, gamma = static_cast<Real>(attrs.real("gamma"));
    if (inputs.pyramid) {
      finest_scale = static_cast<Real>(attrs.real("finest_scale"));
      box_scale = static_cast<Real>(attrs.real("box_scale"));
    }
    const auto& given = attrs.list(inputs.pyramid ? "spatial_scales" : "spatial_scale");
    for (int l = 0; l < level_count; ++l) {
      const FeatureMap map(problem, inputs.first_level + l);
      levels[l] = {data(l, inputs.first_level + l), channels, map.height, map.width};
      scales[l] = static_cast<Real>(given[l]);
    }
  }

  OPGRAFT_PORTABLE bool divide(Real length, int bins, Side<Real>& side) const {
    side.length = length, side.bin_size = length / bins;
    const Real samples = sampling_ratio > 0 ? sampling_ratio : std::ceil(side.bin_size);
    if (samples > kMaxSamples) return false;
    side.samples = samples > 0 ? static_cast<int>(samples) : 0;
    return true;
  }
};

inline int64_t channels_of_levels(const Call& call) {
  return FeatureMap(call.problem, Inputs(call.problem).first_level).channels;
}

template <class T, class Element>
Planes<T> output_of(const Call& call, const Pooling<T, Element>& pooling) {
  return {call.out<T>(0), pooling.channels, pooling.bins(),
          call.problem.attrs.integer("channels_last") == 1};
}

inline bool takes_max(const Call& call) {
  return has_attr(*call.problem.op, "mode") && call.problem.attrs.choice("mode") == "max";
}

// The first of equal samples wins, and so does the first NaN.
template <class V>
OPGRAFT_PORTABLE auto beats(V sample, V best) {
  return (best == best) & !(sample <= best);
}

}  // namespace roi
}  // namespace opgraft

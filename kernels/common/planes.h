// What the kernels share whose every output pixel is a weighted sum of input pixels. Such a sum has
// one weight for all channels, so they read their input with channels last.
#pragma once

#include "common/portable.h"

namespace opgraft {

// One image with channels last, from one of its channels on.
template <class Element>
struct Pixels {
  OPGRAFT_PORTABLE Element* at(int pixel) const { return data + pixel * stride; }
  OPGRAFT_PORTABLE Pixels from(int64_t channel) const {
    return {data + channel, stride, height, width};
  }

  Element* data;
  int64_t stride;
  int height, width;
};

// Images in either layout, whose pixels are numbered row by row.
template <class T>
struct Planes {
  OPGRAFT_PORTABLE T* at(int64_t image, int64_t channel, int64_t pixel) const {
    return data + (channels_last ? (image * pixels + pixel) * channels + channel
                                 : (image * channels + channel) * pixels + pixel);
  }

  T* data;
  int64_t channels;
  int pixels;
  bool channels_last;
};

// An input of four axes, in the layout that the attribute `channels_last` gives it.
struct FeatureMap {
  FeatureMap(const Problem& problem, int input)
      : channels_last(problem.attrs.integer("channels_last")),
        images(problem.in[input][0]),
        channels(problem.in[input][channels_last ? 3 : 1]),
        height(static_cast<int>(problem.in[input][channels_last ? 1 : 2])),
        width(static_cast<int>(problem.in[input][channels_last ? 2 : 3])) {}

  OPGRAFT_PORTABLE int pixels() const { return height * width; }
  bool needs_copy() const { return !channels_last && channels > 1; }
  // `data` has channels last.
  template <class Element>
  OPGRAFT_PORTABLE Pixels<Element> image(Element* data, int64_t index) const {
    return {data + index * pixels() * channels, channels, height, width};
  }

  bool channels_last;
  int64_t images, channels;
  int height, width;
};

// So that a pixel's number fits an int, and a side is exact in a float.
constexpr int kMaxMapSide = 1 << 15;

struct MapDims {
  Dims in_layout(bool channels_last) const {
    if (channels_last) return {images, height, width, channels};
    return {images, channels, height, width};
  }

  Dim images, channels, height, width;
};

inline const char* map_axes(const Shapes& s) {
  return s.attrs.integer("channels_last") ? "[N, H, W, C]" : "[N, C, H, W]";
}

inline void check_map_sides(const Dim& height, const Dim& width) {
  for (const Dim& side : {height, width}) {
    require(may_be_at_most(1, side) && may_be_at_most(side, kMaxMapSide),
            "expected a height and a width from 1 to ", kMaxMapSide, ", got ", side);
  }
}

inline MapDims check_map(Shapes& s, int input) {
  const Dims& d = s.input(input, 4, map_axes(s));
  const MapDims map = s.attrs.integer("channels_last") ? MapDims{d[0], d[3], d[1], d[2]}
                                                       : MapDims{d[0], d[1], d[2], d[3]};
  check_map_sides(map.height, map.width);
  return map;
}

// The workspace for copies of these inputs with channels last.
inline size_t room_for_copies(const Problem& problem, int first, int count = 1) {
  if (problem.attrs.integer("channels_last")) return 0;
  Workspace space;
  for (int input = first; input < first + count; ++input) {
    if (problem.in[input][1] > 1) space.take<char>(problem.in[input].bytes());
  }
  return space.bytes();
}

inline Attr channels_last_attr() {
  return {"channels_last", AttrType::kInt, "1 if channels are the last axis", 0, 1};
}

}  // namespace opgraft

// What the convolutions share: their geometry, attributes, shape rule and packed layout.
#pragma once

#include "common/portable.h"
#include "core/call.h"

namespace opgraft::conv {

// Pixels, over the whole batch, are numbered in 32 bits. Elements are not.
constexpr int64_t kMaxPixels = 1 << 30;
constexpr int kMaxKernelSize = 1024;

// strides, pads, dilations, groups and channels_last.
std::vector<Attr> attrs();

struct Sizes {
  Dim batch, inputs, outputs, height, width;  // of the output
  Dims output;                                // in the input's layout
};

// Checks the first input and the weight.
Sizes check_shapes(Shapes& s, int weight);

// An image batch in either layout. Strides are in elements.
struct Images {
  Images(int64_t channels, int64_t h, int64_t w, bool channels_last)
      : channels(channels),
        h(static_cast<int>(h)),
        w(static_cast<int>(w)),
        image_stride(channels * h * w),
        channel_stride(channels_last ? 1 : h * w),
        pixel_stride(channels_last ? channels : 1) {}

  OPGRAFT_PORTABLE int64_t plane() const { return int64_t{h} * w; }

  int64_t channels;
  int h, w;
  int64_t image_stride, channel_stride, pixel_stride;
};

struct Axis {
  int kernel, stride, pad, dilation;

  // The input position of output `at`'s first tap.
  OPGRAFT_PORTABLE int origin(int at) const { return at * stride - pad; }
};

struct Geometry {
  Geometry(const Problem& problem, const Spec& weight, HeightWidth output_size);

  OPGRAFT_PORTABLE int taps() const { return y.kernel * x.kernel; }
  OPGRAFT_PORTABLE int64_t pixels() const { return batch * out.plane(); }

  Images in, out;
  int64_t batch;
  int groups, group_inputs, group_outputs;
  Axis y, x;
};

struct alignas(16) Chunk {
  char bytes[16];
};

// On CUDA both sides of the product are rows of 16-byte chunks of channels. Each group is cut into
// equal segments, and each segment is padded to a whole number of chunks.
struct Packed {
  Packed(const Geometry& g, DType type, int group_segments, Workspace& space)
      : segment_channels(static_cast<int>(ceil_div(g.group_inputs, group_segments))),
        segment_chunks(static_cast<int>(ceil_div(segment_channels * size_of(type), sizeof(Chunk)))),
        group_chunks(group_segments * segment_chunks),
        weights(space.take<Chunk>(int64_t{g.groups} * g.group_outputs * g.taps() * group_chunks)),
        input(space.take<Chunk>(g.batch * g.in.plane() * g.groups * group_chunks)) {}

  int segment_channels, segment_chunks, group_chunks;
  Chunk* weights;  // [O, kh, kw, group_chunks]
  Chunk* input;    // [N, H, W, groups, group_chunks]
};

}  // namespace opgraft::conv

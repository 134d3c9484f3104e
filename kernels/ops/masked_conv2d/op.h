// Masked convolution: zero-padded convolution plus bias where mask > 0, and exactly 0 elsewhere.
//
// The active output pixels are compacted into a list, and their patches are gathered straight into
// a matrix product. A dense mask is bound by arithmetic, a sparse one by reading the input and
// zeroing the output.
#pragma once

#include "common/portable.h"
#include "core/call.h"

namespace opgraft {

OPGRAFT_DECLARE_KERNELS(masked_conv2d)

namespace masked {

enum Input { kInput, kMask, kWeight, kBias };

// Pixels, over the whole batch, are numbered in 32 bits. Elements are not.
constexpr int64_t kMaxPixels = 1 << 30;
constexpr int kMaxKernelSize = 1024;

// An image batch in either layout. Strides are in elements.
struct Images {
  Images(const Spec& spec, bool channels_last)
      : channels(spec[channels_last ? 3 : 1]),
        h(static_cast<int>(spec[channels_last ? 1 : 2])),
        w(static_cast<int>(spec[channels_last ? 2 : 3])),
        image_stride(spec.count(1)),
        channel_stride(channels_last ? 1 : plane()),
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
  explicit Geometry(const Problem& problem)
      : in(problem.in[kInput], problem.attrs.integer("channels_last")),
        out(problem.out[0], problem.attrs.integer("channels_last")),
        batch(problem.in[kInput][0]),
        mask_stride(problem.in[kMask][0] == 1 ? 0 : out.plane()),
        groups(static_cast<int>(problem.attrs.integer("groups"))),
        group_inputs(static_cast<int>(problem.in[kWeight][1])),
        group_outputs(static_cast<int>(ceil_div(problem.in[kWeight][0], groups))) {
    const Spec& weight = problem.in[kWeight];
    const HeightWidth stride = problem.attrs.pair("strides"), pad = problem.attrs.pair("pads");
    const HeightWidth dilation = problem.attrs.pair("dilations");
    y = {int(weight[2]), int(stride.h), int(pad.h), int(dilation.h)};
    x = {int(weight[3]), int(stride.w), int(pad.w), int(dilation.w)};
  }

  OPGRAFT_PORTABLE int taps() const { return y.kernel * x.kernel; }
  OPGRAFT_PORTABLE int64_t pixels() const { return batch * out.plane(); }

  Images in, out;
  int64_t batch, mask_stride;
  int groups, group_inputs, group_outputs;
  Axis y = {}, x = {};
};

struct CpuScratch {
  CpuScratch(const Problem& problem, Workspace& space) {
    const DType type = problem.data_type();
    active = space.take<int32_t>(Geometry(problem).pixels());
    wide_weights = space.take<float>(type == wide(type) ? 0 : problem.in[kWeight].count());
  }

  int32_t* active;
  float* wide_weights;  // only beside 16-bit data
};

// On CUDA both sides of the product are rows of 16-byte chunks of channels, each group padded to
// a whole number of chunks.
struct alignas(16) Chunk {
  char bytes[16];
};

struct CudaScratch {
  CudaScratch(const Problem& problem, Workspace& space) {
    const Geometry g(problem);
    group_chunks =
        static_cast<int>(ceil_div(g.group_inputs * size_of(problem.data_type()), sizeof(Chunk)));
    count = space.take<int32_t>(1);
    active = space.take<int32_t>(g.pixels());
    weights = space.take<Chunk>(int64_t{g.groups} * g.group_outputs * g.taps() * group_chunks);
    input = space.take<Chunk>(g.batch * g.in.plane() * g.groups * group_chunks);
  }

  int group_chunks;
  int32_t *count, *active;
  Chunk* weights;  // [O, kh, kw, group_chunks]
  Chunk* input;    // [N, H, W, groups, group_chunks]
};

}  // namespace masked
}  // namespace opgraft

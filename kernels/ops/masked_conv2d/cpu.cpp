// A task takes one tile of active pixels. Their patches are gathered from the input as it lies.
#include "common/cpu/convolution.h"
#include "ops/masked_conv2d/op.h"

namespace opgraft::OPGRAFT_ISA {
namespace {

using namespace masked;

// Gives the patches of a tile of pixels one row at a time, in the weights' order: channel, kernel
// row, kernel column.
template <class T>
class Patches {
 public:
  using Gemm = GatherGemm<Wide<T>>;

  Patches(const Geometry& g, const T* channel, const int32_t* pixels) : g_(g), channel_(channel) {
    std::fill_n(inside_y_, g.y.kernel, 0);
    std::fill_n(inside_x_, g.x.kernel, 0);
    for (int p = 0; p < Gemm::kPixels; ++p) {
      const int pixel = pixels[p], n = pixel / g.out.plane(), at = pixel % g.out.plane();
      const int y = g.y.origin(at / g.out.w), x = g.x.origin(at % g.out.w);
      origin_[p] = n * g.in.image_stride + (int64_t{y} * g.in.w + x) * g.in.pixel_stride;
      mark(inside_y_, g.y, y, g.in.h, p);
      mark(inside_x_, g.x, x, g.in.w, p);
      bool& adjacent = adjacent_[p / kLanes<T>];
      adjacent = p % kLanes<T> == 0 || (adjacent && origin_[p] == origin_[p - 1] + 1);
    }
  }

  OPGRAFT_INLINE void next(typename Gemm::Row& row) {
    const int64_t tap =
        (int64_t{i_} * g_.y.dilation * g_.in.w + j_ * g_.x.dilation) * g_.in.pixel_stride;
    const uint64_t inside = inside_y_[i_] & inside_x_[j_];
    for (int v = 0; v < Gemm::kVectors; ++v) {
      const uint32_t lanes = inside >> v * kLanes<T> & kAllLanes<T>;
      const int64_t* origins = origin_ + v * kLanes<T>;
      row[v] = adjacent_[v] ? load_where(channel_ + tap + origins[0], lanes)
                            : gather_where(channel_ + tap, origins, lanes);
    }
    if (++j_ < g_.x.kernel) return;
    j_ = 0;
    if (++i_ < g_.y.kernel) return;
    i_ = 0;
    channel_ += g_.in.channel_stride;
  }

 private:
  static void mark(uint64_t* inside, const conv::Axis& axis, int origin, int size, int pixel) {
    for (int tap = 0; tap < axis.kernel; ++tap) {
      const int at = origin + tap * axis.dilation;
      inside[tap] |= uint64_t{at >= 0 && at < size} << pixel;
    }
  }

  const Geometry g_;
  const T* channel_;
  int i_ = 0, j_ = 0;
  int64_t origin_[Gemm::kPixels];
  bool adjacent_[Gemm::kVectors];  // whether a vector's pixels follow each other in memory
  uint64_t inside_y_[conv::kMaxKernelSize], inside_x_[conv::kMaxKernelSize];  // a bit a pixel
};

int64_t compact(const Geometry& g, const Integers& mask, int32_t* active) {
  int64_t count = 0;
  for (int64_t n = 0; n < g.batch; ++n) {
    for (int64_t at = 0; at < g.out.plane(); ++at) {
      active[count] = static_cast<int32_t>(n * g.out.plane() + at);
      count += mask[n * g.mask_stride + at] > 0;
    }
  }
  return count;
}

template <class T>
const Wide<T>* wide_weights(const Call& call, const CpuScratch& scratch) {
  const T* weights = call.in<T>(kWeight);
  if constexpr (std::is_same_v<T, Wide<T>>) {
    return weights;
  } else {
    parallel_ranges(call, call.problem.in[kWeight].count(), sizeof(float),
                    [&](int64_t first, int64_t last) {
                      for_each_vector<T>(first, last, [&](int64_t i, auto lanes) {
                        store(scratch.wide_weights + i, load(weights + i, lanes), lanes);
                      });
                    });
    return scratch.wide_weights;
  }
}

template <class T>
void convolve(const Call& call) {
  const Geometry g(call.problem);
  Workspace space(call.workspace);
  const CpuScratch scratch(call.problem, space);
  const int64_t active = compact(g, Integers(call, kMask), scratch.active);
  if (active < g.pixels()) fill_zeros(call, call.outputs[0], call.problem.out[0].bytes());

  const int64_t depth = int64_t{g.group_inputs} * g.taps();
  convolve_pixels<T>(
      call, g, wide_weights<T>(call, scratch), Reals<T>(call, kBias), active,
      [&](int64_t i) { return scratch.active[i]; },
      [&](auto& gemm, int group, const int32_t* pixels) {
        Patches<T> patches(g, call.in<T>(kInput) + group * g.group_inputs * g.in.channel_stride,
                           pixels);
        for (int64_t k = 0; k < depth; ++k) patches.next(*gemm.next_rows(1));
      });
}

}  // namespace

void masked_conv2d(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&](auto type) { convolve<decltype(type)>(call); });
}

}  // namespace opgraft::OPGRAFT_ISA

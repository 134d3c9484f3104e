// Samples are blended along channels, and turned a square at a time into the GEMM's rows of pixels.
#include "common/cpu/bilinear.h"
#include "common/cpu/convolution.h"
#include "common/cpu/shuffle.h"
#include "ops/deform_conv2d/op.h"

namespace opgraft::OPGRAFT_ISA {
namespace {

using namespace deform;

template <class T>
struct Job {
  explicit Job(const Call& call) : g(call.problem), offsets(call) {}

  Tap<Wide<T>> tap(int pixel, int offset_group, int index) const {
    const int size = static_cast<int>(g.out.plane()), at = pixel % size;
    return offsets.tap(g, g.plane_of(pixel / size, offset_group, index), at,
                       g.y.origin(at / g.out.w) + index / g.x.kernel * g.y.dilation,
                       g.x.origin(at % g.out.w) + index % g.x.kernel * g.x.dilation,
                       [](const Reals<T>& reals, int64_t i) { return read(reals, i); });
  }

  const Geometry g;
  const Offsets<T> offsets;
};

// One tap of one pixel. A corner outside the image points at zeros, and never moves along them.
template <class T>
struct Corners {
  void locate(const Tap<Wide<T>>& tap, const T* image, int64_t stride) {
    static const T kOutside[kLanes<T>] = {};
    for (int k = 0; k < kCorners; ++k) {
      const bool inside = tap.sample.inside(k);
      row[k] = inside ? image + tap.sample.pixel(k) * stride : kOutside;
      moves[k] = inside ? ~0u : 0;
      weight[k] = tap.scale * tap.sample.weight(k);
    }
  }

  template <class Lanes>
  OPGRAFT_INLINE Vec<T> blend(int channel, Lanes lanes) const {
    Vec<T> sum = {};
#pragma GCC unroll 4
    for (int k = 0; k < kCorners; ++k)
      sum += weight[k] * load(row[k] + (channel & moves[k]), lanes);
    return sum;
  }

  const T* row[kCorners];
  unsigned moves[kCorners];
  Wide<T> weight[kCorners];
};

template <class T>
void gather(const Job<T>& job, const T* input, GatherGemm<Wide<T>>& gemm, int group,
            const int32_t* pixels) {
  using Gemm = GatherGemm<Wide<T>>;
  const Geometry& g = job.g;
  const int channels = g.group_inputs / g.group_segments;
  for (int tap = 0; tap < g.taps(); ++tap) {
    for (int first = group * g.group_inputs; first < (group + 1) * g.group_inputs;
         first += channels) {
      Corners<T> corners[Gemm::kPixels];
      for (int p = 0; p < Gemm::kPixels; ++p) {
        corners[p].locate(job.tap(pixels[p], first / g.offset_channels, tap),
                          input + pixels[p] / g.out.plane() * g.in.image_stride + first,
                          g.in.channels);
      }
      for_each_vector<T>(0, channels, [&](int c, auto lanes) {
        typename Gemm::Row* rows = gemm.next_rows(std::min(kLanes<T>, channels - c));
        for (int v = 0; v < Gemm::kVectors; ++v) {
          Vec<T> square[kLanes<T>];
#pragma GCC unroll 16
          for (int p = 0; p < kLanes<T>; ++p)
            square[p] = corners[v * kLanes<T> + p].blend(c, lanes);
          transpose(square);
#pragma GCC unroll 16
          for (int i = 0; i < kLanes<T>; ++i) rows[i][v] = square[i];
        }
      });
    }
  }
}

template <class T>
void forward(const Call& call) {
  const Job<T> job(call);
  const Geometry& g = job.g;
  Workspace space(call.workspace);
  const CpuScratch scratch(call.problem, space);
  auto* weights = static_cast<Wide<T>*>(scratch.weights);
  transpose_matrices(call, call.in<T>(kWeight), g.out.channels, g.group_inputs, g.taps(), weights);
  const T* input = call.in<T>(kInput);
  if (!call.problem.attrs.integer("channels_last")) {
    transpose_matrices(call, input, g.batch, g.in.channels, g.in.plane(),
                       static_cast<T*>(scratch.input));
    input = static_cast<T*>(scratch.input);
  }
  convolve_pixels<T>(
      call, g, weights, Reals<T>(call, kBias), g.pixels(),
      [](int64_t i) { return static_cast<int32_t>(i); },
      [&](auto& gemm, int group, const int32_t* pixels) {
        gather(job, input, gemm, group, pixels);
      });
}

template <class T>
void weigh_taps(const Call& call, const Job<T>& job, int pixel) {
  const Geometry& g = job.g;
  const int64_t size = g.out.plane(), n = pixel / size, at = pixel % size;
  for (int index = 0; index < g.taps(); ++index) {
    for (int group = 0; group < g.offset_groups; ++group) {
      const Tap<Wide<T>> tap = job.tap(pixel, group, index);
      const int64_t channel = group * g.offset_channels, first = g.plane_of(n, group, index) * size;
      const int64_t column = (int64_t{pixel} * g.taps() + index) * g.in.channels + channel;
      const auto sum =
          weigh_slopes(tap.sample, call.in<T>(kInput) + n * g.in.image_stride + channel,
                       g.in.channels, call.in<T>(kGradColumns) + column, g.offset_channels,
                       [&](int64_t c, Vec<T> values, auto lanes) {
                         store(call.out<T>(kColumns) + column + c, tap.scale * values, lanes);
                       });
      call.out<Wide<T>>(kGradMask)[first + at] = sum.value;
      call.out<Wide<T>>(kGradOffset)[2 * first + at] = tap.scale * sum.y;
      call.out<Wide<T>>(kGradOffset)[2 * first + size + at] = tap.scale * sum.x;
    }
  }
}

template <class T>
void backward(const Call& call) {
  constexpr int kTaskChannels = 128;
  const Job<T> job(call);
  const Geometry& g = job.g;
  parallel_ranges(call, g.pixels(), g.taps() * g.in.channels * sizeof(T),
                  [&](int64_t first, int64_t last) {
                    for (int64_t pixel = first; pixel < last; ++pixel)
                      weigh_taps(call, job, static_cast<int>(pixel));
                  });

  // A task owns some channels of one image, so its sums come in a fixed order.
  fill_zeros(call, call.outputs[kGradInput], call.problem.out[kGradInput].bytes());
  const int64_t blocks = ceil_div(g.offset_channels, kTaskChannels);
  parallel_for(call, g.batch * g.offset_groups * blocks, [&](int64_t task) {
    const int64_t n = task / blocks / g.offset_groups, start = task % blocks * kTaskChannels;
    const int group = task / blocks % g.offset_groups;
    const int64_t channel = group * g.offset_channels + start;
    Wide<T>* to = call.out<Wide<T>>(kGradInput) + n * g.in.image_stride + channel;
    for (int64_t pixel = n * g.out.plane(); pixel < (n + 1) * g.out.plane(); ++pixel) {
      for (int index = 0; index < g.taps(); ++index) {
        const Tap<Wide<T>> tap = job.tap(static_cast<int>(pixel), group, index);
        spread(tap.sample, tap.scale, to, g.in.channels,
               call.in<T>(kGradColumns) + (pixel * g.taps() + index) * g.in.channels + channel,
               std::min<int64_t>(kTaskChannels, g.offset_channels - start));
      }
    }
  });
}

}  // namespace

void deform_conv2d(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&](auto type) { forward<decltype(type)>(call); });
}

void deform_conv2d_backward(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&](auto type) { backward<decltype(type)>(call); });
}

}  // namespace opgraft::OPGRAFT_ISA

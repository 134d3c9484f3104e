// A convolution's side of the gather-GEMM: tasks of pixels by output channels, and their results.
#pragma once

#include "common/convolution.h"
#include "common/cpu/gather_gemm.h"
#include "common/cpu/parallel.h"

namespace opgraft::OPGRAFT_ISA {

template <class T, class Row>
void scatter(const conv::Images& out, const Row* sums, int outputs, const int32_t* pixels,
             int count, T* y) {
  for (int first = 0; first < count; first += kLanes<T>) {
    const int lanes = std::min(kLanes<T>, count - first);
    int64_t at[kLanes<T>];
    for (int p = 0; p < lanes; ++p) {
      const int pixel = pixels[first + p];
      at[p] = pixel / out.plane() * out.image_stride + pixel % out.plane() * out.pixel_stride;
    }
    const bool adjacent = lanes == kLanes<T> && at[lanes - 1] == at[0] + lanes - 1;
    for (int o = 0; o < outputs; ++o) {
      T* channel = y + o * out.channel_stride;
      if (adjacent) {
        store(channel + at[0], sums[o][first / kLanes<T>]);
        continue;
      }
      T values[kLanes<T>];
      store(values, sums[o][first / kLanes<T>]);
      for (int p = 0; p < lanes; ++p) channel[at[p]] = values[p];
    }
  }
}

// Computes the output at pixel(0) to pixel(count - 1), which are numbered through the batch.
// gather(gemm, group, pixels) fills the rows of one tile's patches, in the weights' order. A short
// tile repeats its last pixel.
template <class T, class Pixel, class Gather>
void convolve_pixels(const Call& call, const conv::Geometry& g, const Wide<T>* weights,
                     const Reals<T>& bias, int64_t count, Pixel pixel, Gather gather) {
  using Gemm = GatherGemm<Wide<T>>;
  const int64_t depth = int64_t{g.group_inputs} * g.taps(), tiles = ceil_div(count, Gemm::kPixels);
  const int64_t per_group = ceil_div(g.group_outputs, Gemm::kMaxOutputs);
  parallel_for(call, g.groups * per_group * tiles, [&](int64_t task) {
    const int64_t start = task % tiles * Gemm::kPixels, block = task / tiles % per_group;
    const int group = static_cast<int>(task / tiles / per_group);
    const int outputs =
        std::min<int64_t>(Gemm::kMaxOutputs, g.group_outputs - block * Gemm::kMaxOutputs);
    const int64_t first = int64_t{group} * g.group_outputs + block * Gemm::kMaxOutputs;
    int32_t pixels[Gemm::kPixels];
    for (int p = 0; p < Gemm::kPixels; ++p) pixels[p] = pixel(std::min(start + p, count - 1));

    Gemm gemm(weights + first * depth, depth, outputs);
    for (int o = 0; o < outputs; ++o)
      std::fill_n(gemm.sums[o], Gemm::kVectors, splat(read(bias, first + o)));
    gather(gemm, group, pixels);
    gemm.flush();
    scatter(g.out, gemm.sums, outputs, pixels, std::min<int64_t>(Gemm::kPixels, count - start),
            call.out<T>(0) + first * g.out.channel_stride);
  });
}

}  // namespace opgraft::OPGRAFT_ISA

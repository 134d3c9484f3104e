// A task takes a strip of pixels of one group of channels.
#include "common/cpu/planes.h"
#include "ops/carafe/op.h"

namespace opgraft::OPGRAFT_ISA {
namespace {

using namespace reassembly;

template <class T, bool kBack>
void blend(const Call& call, const Blend<T, kBack>& job) {
  const Geometry& g = job.g;
  parallel_strips(call, g.small.images * g.groups, job.out.pixels, [&](int64_t item, Range pixels) {
    const int64_t image = item / g.groups, start = item % g.groups * g.group_size();
    const auto compute = [&](int pixel, int64_t first, int count, Wide<T>* results) {
      sum_taps(job.image(image).from(first), count, results, [&](auto fn) {
        job.for_each_term(item, pixel, [&](int source, T mask) { fn(source, to_wide(mask)); });
      });
    };
    write_pixels(job.out, image, {start, start + g.group_size()}, pixels, compute);
  });
}

template <class T>
void masks_backward(const Call& call) {
  const Geometry g(call.problem);
  Wide<T>* out = call.out<Wide<T>>(kGradMasks);
  parallel_strips(
      call, g.small.images * g.groups, g.large.pixels(), [&](int64_t item, Range strip) {
        const int64_t image = item / g.groups, start = item % g.groups * g.group_size();
        const auto features = g.small.image(call.in<T>(kFeatures), image).from(start);
        const auto grad = g.large.image(call.in<T>(kGradOutput), image).from(start);
        for (int pixel = static_cast<int>(strip.first); pixel < strip.last; ++pixel) {
          g.for_each_source(pixel, [&](int tap, int source) {
            out[g.mask(item, tap, pixel)] =
                source < 0 ? 0 : dot(features.at(source), grad.at(pixel), g.group_size());
          });
        }
      });
}

}  // namespace

void carafe(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&]<class T>(T) {
    Workspace space(call.workspace);
    blend(call, Blend<T, false>(call, with_channels_last<T>(call, kFeatures, space)));
  });
}

void carafe_backward(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&]<class T>(T) {
    blend(call, Blend<T, true>(call, call.in<T>(kGradOutput)));
    masks_backward<T>(call);
  });
}

}  // namespace opgraft::OPGRAFT_ISA

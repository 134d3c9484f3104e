// Forward, a task takes a strip of pixels, and backward a run of channels.
#include "common/cpu/planes.h"
#include "ops/rotated_feature_align/op.h"

namespace opgraft::OPGRAFT_ISA {
namespace {

using namespace refinement;

template <class T>
auto taps_of(const Job<T>& job, int64_t image, int pixel) {
  return [&job, image, pixel](auto fn) {
    fn(pixel, 1);
    const auto field = [&](int64_t i) { return read(job.boxes, i); };
    job.for_each_point(image, pixel, field, [&](Point<Wide<T>> point) {
      ClampedSample<Wide<T>>(point, job.map.height, job.map.width).for_each_corner(fn);
    });
  };
}

template <class T>
void forward(const Call& call) {
  const Job<T> job(call);
  Workspace space(call.workspace);
  const T* features = with_channels_last<T>(call, kFeatures, space);
  parallel_strips(call, job.map.images, job.map.pixels(), [&](int64_t image, Range pixels) {
    const auto compute = [&](int pixel, int64_t first, int count, Wide<T>* results) {
      sum_taps(job.map.image(features, image).from(first), count, results,
               taps_of(job, image, pixel));
    };
    write_pixels(job.output(call), image, {0, job.map.channels}, pixels, compute);
  });
}

template <class T>
void backward(const Call& call) {
  const Job<T> job(call);
  const FeatureMap& map = job.map;
  fill_zeros(call, call.outputs[0], call.problem.out[0].bytes());
  parallel_runs(call, map.images, map.channels, [&](int64_t image, int64_t first, int count) {
    const auto grad = map.image(call.in<T>(kFeatures), image).from(first);
    const auto sums = map.image(call.out<Wide<T>>(0), image).from(first);
    for (int pixel = 0; pixel < map.pixels(); ++pixel)
      spread_taps(sums, count, grad.at(pixel), taps_of(job, image, pixel));
  });
}

}  // namespace

void rotated_feature_align(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&](auto type) { forward<decltype(type)>(call); });
}

void rotated_feature_align_backward(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&](auto type) { backward<decltype(type)>(call); });
}

}  // namespace opgraft::OPGRAFT_ISA

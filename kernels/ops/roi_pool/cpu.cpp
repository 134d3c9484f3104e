// Forward, a task takes one box. Backward, it takes a few channels of one image, so that no two add
// to the same place.
#include <atomic>

#include "common/cpu/planes.h"
#include "ops/roi_pool/op.h"

namespace opgraft::OPGRAFT_ISA {
namespace {

using namespace pool;

constexpr int kVectorsAtOnce = 4;
constexpr int kPlanesInTask = 8;  // few enough to stay in the cache while they are added to
constexpr auto kRead = [](const auto& reals, int64_t i) { return read(reals, i); };

template <class T>
void check_images(const Reals<T>& boxes, int64_t count, int64_t images) {
  for (int64_t box = 0; box < count; ++box) {
    const Wide<T> field = read(boxes, box * kFields);
    if (image_of(field, images) != kNowhere) continue;
    fail(Fault::kIndex, "expected each box to name one of the ", images, " images, got ", field,
         " in box ", box);
  }
}

// Of a bin that holds a pixel. `largest` and `places` have room for whole vectors.
template <int kVectors, class T, class Lanes>
OPGRAFT_INLINE void search(const Pixels<const T>& image, Span rows, Span columns, Lanes lanes,
                           Wide<T>* largest, void* places) {
  using Places = decltype(Vec<T>{} < Vec<T>{});
  Vec<T> best[kVectors];
  Places place[kVectors];
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    best[v] = splat<Wide<T>>(-INFINITY);
    place[v] = Places{} + (rows.first * image.width + columns.first);
  }
  for (int y = rows.first; y < rows.last; ++y) {
    for (int x = columns.first; x < columns.last; ++x) {
      const int pixel = y * image.width + x;
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Vec<T> given = load(image.at(pixel) + v * kLanes<T>, lanes);
        const Places here = best[v] == best[v] ? Places{} + pixel : place[v];
        place[v] = given <= best[v] ? place[v] : here;
        const Vec<T> value = best[v] == best[v] ? given : best[v];
        best[v] = given <= best[v] ? best[v] : value;
      }
    }
  }
  std::memcpy(largest, best, sizeof best);
  std::memcpy(places, place, sizeof place);
}

template <class T>
void forward(const Call& call) {
  using Place = std::conditional_t<sizeof(Wide<T>) == 8, int64_t, int32_t>;
  const Job<T> job(call);
  check_images(job.boxes, job.count, job.map.images);
  for (int64_t box = 0; box < job.count; ++box)
    require(job.region(box, kRead).finite(), "expected finite boxes, but box ", box, " is not");
  Workspace space(call.workspace);
  const T* input = with_channels_last<T>(call, kInput, space);
  parallel_for(call, job.count, [&](int64_t box) {
    const Region<Wide<T>> region = job.region(box, kRead);
    const auto compute = [&](int bin, int64_t first, int count, Wide<T>* results) {
      const Pixels<const T> image = job.map.image(input, region.image).from(first);
      const Span rows = region.rows.span(bin / job.width);
      const Span columns = region.columns.span(bin % job.width);
      Place places[kRun];
      if (rows.first < rows.last && columns.first < columns.last) {
        int c = 0;
        for (; c + kVectorsAtOnce * kLanes<T> <= count; c += kVectorsAtOnce * kLanes<T>)
          search<kVectorsAtOnce>(image.from(c), rows, columns, Whole{}, results + c, places + c);
        for_each_vector<T>(c, count, [&](int64_t rest, auto lanes) {
          search<1>(image.from(rest), rows, columns, lanes, results + rest, places + rest);
        });
      } else {
        std::fill_n(results, count, 0);
        std::fill_n(places, count, kNowhere);
      }
      int32_t* to = job.argmax.at(box, first, bin);
      const int64_t stride = job.argmax.pixels;
      for (int c = 0; c < count; ++c) to[c * stride] = static_cast<int32_t>(places[c]);
    };
    write_pixels(job.output, box, {0, job.map.channels}, {0, job.output.pixels}, compute);
  });
}

template <class T>
void backward(const Call& call) {
  const Gradient<T> job(call);
  check_images(job.boxes, job.count, job.images);
  const int64_t runs = ceil_div(job.channels, kPlanesInTask);
  std::atomic<int64_t> stray = kNowhere;
  parallel_for(call, job.images * runs, [&stray, job, runs](int64_t task) {
    const int64_t image = task / runs, first = task % runs * kPlanesInTask;
    const int64_t planes = std::min<int64_t>(kPlanesInTask, job.channels - first);
    Wide<T>* sums = job.sums + (image * job.channels + first) * job.pixels;
    std::fill_n(sums, planes * job.pixels, 0);
    for (int64_t box = 0; box < job.count; ++box) {
      if (image_of(read(job.boxes, box * kFields), job.images) != image) continue;
      int64_t at = (box * job.channels + first) * job.bins;
      for (int64_t plane = 0; plane < planes; ++plane) {
        for (int64_t bin = 0; bin < job.bins; ++bin, ++at) {
          const int64_t pixel = job.argmax[at];
          if (pixel >= 0 && pixel < job.pixels) {
            sums[plane * job.pixels + pixel] += to_wide(job.grad[at]);
          } else if (pixel != kNowhere) {
            stray.store(pixel, std::memory_order_relaxed);
          }
        }
      }
    }
  });
  if (stray != kNowhere)
    fail(Fault::kIndex, "expected argmax from -1 to ", job.pixels - 1, ", got ", stray.load());
}

}  // namespace

void roi_pool(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&](auto type) { forward<decltype(type)>(call); });
}

void roi_pool_backward(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&](auto type) { backward<decltype(type)>(call); });
}

}  // namespace opgraft::OPGRAFT_ISA

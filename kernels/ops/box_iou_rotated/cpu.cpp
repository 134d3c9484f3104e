#include "common/cpu/boxes.h"
#include "common/cpu/parallel.h"
#include "ops/box_iou_rotated/op.h"

namespace opgraft::OPGRAFT_ISA {
namespace {

using namespace rotated_iou;

template <class T>
void overlap(const Call& call) {
  using Boxes = RotatedBox<Vec<T>>;
  const Settings s(call.problem);
  const auto read_vector = [&](int input, int64_t first) {
    Boxes boxes = {};
    for (int i = 0; i < kLanes<T> && first + i < s.columns; ++i)
      set_lane(boxes, i, read_box<RotatedBox>(call.in<T>(input), first + i, s.clockwise));
    return boxes;
  };
  // From `first` to `last` vectors of one row of the output.
  const auto write = [&](T* row, int64_t first, int64_t last, auto left, auto right) {
    for_each_vector<T>(
        first * kLanes<T>, std::min(last * kLanes<T>, s.columns), [&](int64_t i, auto lanes) {
          const Boxes &a = left(i), &b = right(i);
          store(row + i, any(a.may_touch(b)) ? a.iou(b, s.over_first) : Vec<T>{}, lanes);
        });
  };

  const int64_t vectors = ceil_div(s.columns, kLanes<T>);
  if (s.aligned) {
    return parallel_ranges(call, vectors, sizeof(Boxes), [&](int64_t first, int64_t last) {
      write(
          call.out<T>(0), first, last, [&](int64_t i) { return read_vector(kFirst, i); },
          [&](int64_t i) { return read_vector(kSecond, i); });
    });
  }
  Boxes* columns = Workspace(call.workspace).take<Boxes>(vectors);
  parallel_ranges(call, vectors, sizeof(Boxes), [&](int64_t first, int64_t last) {
    for (int64_t v = first; v < last; ++v) columns[v] = read_vector(kSecond, v * kLanes<T>);
  });
  parallel_rows(
      call, s.rows, vectors, sizeof(Boxes), [&](int64_t row, int64_t first, int64_t last) {
        const Boxes box = in_every_lane(read_box<RotatedBox>(call.in<T>(kFirst), row, s.clockwise));
        write(
            call.out<T>(0) + row * s.columns, first, last,
            [&](int64_t) -> const Boxes& { return box; },
            [&](int64_t i) -> const Boxes& { return columns[i / kLanes<T>]; });
      });
}

}  // namespace

void box_iou_rotated(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&](auto type) { overlap<decltype(type)>(call); });
}

}  // namespace opgraft::OPGRAFT_ISA

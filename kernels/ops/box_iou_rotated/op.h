// The overlap of rotated boxes, which common/boxes.h works out.
//
// Each box's sine and cosine are taken once. Most pairs are then ruled out by their bounding
// circles, so writing the output bounds it unless the boxes crowd.
#pragma once

#include "common/boxes.h"
#include "core/call.h"

namespace opgraft {

OPGRAFT_DECLARE_KERNELS(box_iou_rotated)

namespace rotated_iou {

enum Input { kFirst, kSecond };

struct Settings {
  explicit Settings(const Problem& problem)
      : rows(problem.in[kFirst][0]),
        columns(problem.in[kSecond][0]),
        over_first(problem.attrs.integer("over_first")),
        aligned(problem.attrs.integer("aligned")),
        clockwise(problem.attrs.integer("clockwise")) {}

  int64_t rows, columns;
  bool over_first, aligned, clockwise;
};

}  // namespace rotated_iou
}  // namespace opgraft

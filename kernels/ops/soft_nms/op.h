// Soft NMS takes the best box that is left, and lowers the scores of those that overlap it. Each
// choice depends on the one before, so one thread, or one block, does it all.
#pragma once

#include <cmath>

#include "common/portable.h"

namespace opgraft {

OPGRAFT_DECLARE_KERNELS(soft_nms)

namespace soft {

enum Input { kBoxes, kScores };
enum Output { kIndices, kDecayed };
enum Method { kNaive, kLinear, kGaussian };

// A box that is neither taken nor dropped.
template <class Real>
struct Candidate {
  Real x1, y1, x2, y2, score;
  int index;
};

template <class Real>
struct Rule {
  explicit Rule(const Attrs& attrs)
      : threshold(static_cast<Real>(attrs.real("iou_threshold"))),
        sigma(static_cast<Real>(attrs.real("sigma"))),
        min_score(static_cast<Real>(attrs.real("min_score"))),
        offset(static_cast<Real>(attrs.integer("offset"))),
        method(static_cast<Method>(attrs.integer("method"))) {}

  // Lowers a box's score for one that was taken, and says whether it stays.
  OPGRAFT_PORTABLE bool lower(Candidate<Real>& box, const Candidate<Real>& taken) const {
    const Real w = span(box.x1, box.x2, taken.x1, taken.x2);
    const Real h = span(box.y1, box.y2, taken.y1, taken.y2);
    Real overlap = w > 0 && h > 0 ? w * h / (area(box) + area(taken) - w * h) : 0;
    if (!(overlap > 0)) overlap = 0;
    if (method != kGaussian) {
      if (overlap >= threshold) box.score *= method == kLinear ? 1 - overlap : 0;
    } else if (overlap > 0) {
      box.score *= std::exp(-overlap * overlap / sigma);
    }
    return box.score >= min_score;
  }

  Real threshold, sigma, min_score, offset;
  Method method;

 private:
  OPGRAFT_PORTABLE Real span(Real a1, Real a2, Real b1, Real b2) const {
    return (a2 < b2 ? a2 : b2) - (a1 > b1 ? a1 : b1) + offset;
  }
  OPGRAFT_PORTABLE Real area(const Candidate<Real>& box) const {
    return (box.x2 - box.x1 + offset) * (box.y2 - box.y1 + offset);
  }
};

}  // namespace soft
}  // namespace opgraft

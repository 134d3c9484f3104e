// With z the logit of the wrong answer, which is the input negated in the target's column, each
// element's loss is sigmoid(z)^gamma * softplus(z), times a factor. Both come from exp(-|z|), so
// nothing overflows and nothing cancels. The kernels are bound by the bandwidth of memory.
#pragma once

#include <cmath>

#include "common/portable.h"

namespace opgraft {

OPGRAFT_DECLARE_KERNELS(sigmoid_focal_loss)
OPGRAFT_DECLARE_KERNELS(sigmoid_focal_loss_backward)

namespace focal {

enum Input { kInput, kTarget, kWeight, kGradOutput };

// `V` is a real or a vector of them. `Math` has the device's exp(x) for x <= 0, and its log1p(x)
// for x from 0 to 1.
template <class Math, class Real, class V>
class Terms {
 public:
  OPGRAFT_PORTABLE Terms(V z, Real gamma) : gamma_(gamma) {
    const V below = z < 0 ? z : V{}, above = z < 0 ? V{} : z;
    const V small = Math::exp(below - above), log = Math::log1p(small), large = 1 / (1 + small);
    wrong_ = z < 0 ? small * large : large;
    right_ = z < 0 ? large : small * large;
    entropy_ = above + log;
    if (gamma == 2) {
      focus_ = wrong_ * wrong_;
    } else {
      focus_ = gamma == 0 ? V{} + 1 : Math::exp(gamma * (below - log));
    }
  }

  OPGRAFT_PORTABLE V loss() const { return focus_ * entropy_; }
  // The derivative by z. The comparison keeps an infinite logit from giving zero times infinity.
  OPGRAFT_PORTABLE V slope() const {
    return focus_ * (gamma_ * (right_ == 0 ? V{} : right_ * entropy_) + wrong_);
  }

 private:
  Real gamma_;
  V wrong_, right_, entropy_, focus_;
};

template <class T>
struct Job {
  using Real = Wide<T>;

  explicit Job(const Call& call)
      : input(call.in<T>(kInput)),
        targets(call, kTarget),
        weights(call, kWeight),
        rows(call.problem.in[kInput][0]),
        classes(call.problem.in[kInput][1]),
        gamma(static_cast<Real>(call.problem.attrs.real("gamma"))),
        positive(static_cast<Real>(call.problem.attrs.real("alpha"))),
        negative(static_cast<Real>(1 - call.problem.attrs.real("alpha"))) {}

  OPGRAFT_PORTABLE bool is_class(int64_t target) const { return target >= 0 && target < classes; }

  const T* input;
  Integers targets;
  Reals<T> weights;
  int64_t rows, classes;
  Real gamma, positive, negative;  // the last two are the factors in and beside a target's column
};

}  // namespace focal
}  // namespace opgraft

// Vectors run across the ends of rows, so that they are full however few the classes.
#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"
#include "ops/sigmoid_focal_loss/op.h"

namespace opgraft::OPGRAFT_ISA {
namespace {

using namespace focal;

// The elements whose signs and factors are laid out at a time.
constexpr int kBlock = 1024;

struct Math {
  // `exponential` stops falling at -87.
  static OPGRAFT_INLINE Floats exp(Floats x) { return x < -87.f ? Floats{} : exponential(x); }
  static OPGRAFT_INLINE Doubles exp(Doubles x) { return exponential(x); }

  // The series of 2 atanh(s), whose argument is at most 1/3.
  static OPGRAFT_INLINE Floats log1p(Floats x) {
    const Floats s = x / (2 + x), square = s * s;
    Floats series = splat(2.f / 13);
    for (float term : {2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f})
      series = series * square + term;
    return s * series;
  }
  static OPGRAFT_INLINE Doubles log1p(Doubles x) {
    for (int i = 0; i < kLanes<double>; ++i) x[i] = std::log1p(x[i]);
    return x;
  }
};

template <class T>
void check_targets(const Job<T>& job) {
  for (int64_t row = 0; row < job.rows; ++row) {
    if (job.targets[row] <= job.classes) continue;
    fail(Fault::kIndex, "expected targets of at most ", job.classes, " for ", job.classes,
         " classes, got ", job.targets[row], " in row ", row);
  }
}

// For the elements in [first, last).
template <class T>
void lay_out(const Job<T>& job, int64_t first, int64_t last, Wide<T>* signs, Wide<T>* factors) {
  std::fill(signs, signs + (last - first), 1);
  std::fill(factors, factors + (last - first), job.negative);
  for (int64_t row = first / job.classes; row * job.classes < last; ++row) {
    const int64_t target = job.targets[row], start = row * job.classes - first;
    if (!job.is_class(target)) continue;
    const Wide<T> weight = read(job.weights, target);
    if (weight != 1) {
      std::fill(factors + std::max<int64_t>(start, 0),
                factors + std::min(start + job.classes, last - first), job.negative * weight);
    }
    const int64_t at = start + target;
    if (at >= 0 && at < last - first) signs[at] = -1, factors[at] = job.positive * weight;
  }
}

// Calls fn(i, lanes, terms, sign, factor) for each vector of elements.
template <class T, class Fn>
void for_each_term(const Call& call, Fn fn) {
  using Real = Wide<T>;
  const Job<T> job(call);
  check_targets(job);
  parallel_ranges(call, job.rows * job.classes, sizeof(Real), [&](int64_t first, int64_t last) {
    alignas(kVectorBytes) Real signs[kBlock], factors[kBlock];
    for (; first < last; first += kBlock) {
      const int64_t count = std::min<int64_t>(kBlock, last - first);
      lay_out(job, first, first + count, signs, factors);
      for_each_vector<T>(0, count, [&](int64_t i, auto lanes) {
        const Vec<T> sign = load(signs + i, lanes), z = sign * load(job.input + first + i, lanes);
        fn(first + i, lanes, Terms<Math, Real, Vec<T>>(z, job.gamma), sign,
           load(factors + i, lanes));
      });
    }
  });
}

}  // namespace

void sigmoid_focal_loss(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&]<class T>(T) {
    Wide<T>* loss = call.out<Wide<T>>(0);
    for_each_term<T>(call, [=](int64_t i, auto lanes, const auto& terms, Vec<T>, Vec<T> factor) {
      store(loss + i, factor * terms.loss(), lanes);
    });
  });
}

void sigmoid_focal_loss_backward(const Call& call) {
  with_cpu_type(call.problem.data_type(), [&]<class T>(T) {
    const Wide<T>* grad = call.in<Wide<T>>(kGradOutput);
    T* out = call.out<T>(0);
    for_each_term<T>(call,
                     [=](int64_t i, auto lanes, const auto& terms, Vec<T> sign, Vec<T> factor) {
                       if (grad) factor *= load(grad + i, lanes);
                       store(out + i, sign * factor * terms.slope(), lanes);
                     });
  });
}

}  // namespace opgraft::OPGRAFT_ISA

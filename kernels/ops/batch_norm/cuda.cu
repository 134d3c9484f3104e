#include "ops/batch_norm/map.cuh"

namespace opgraft::cuda {
namespace {

using namespace norm;

template <class T>
struct Normalise {
  static constexpr int kUnroll = 4;

  struct alignas(16) Coefficients {
    float mean, scale, bias;
  };

  explicit Normalise(const Call& call)
      : p(call), in{call.in<T>(kInput), p.residual}, out{call.out<T>(0)} {}

  OPGRAFT_DEVICE Coefficients coefficients(int64_t c) const {
    return {read(p.mean, c), read(p.weight, c) * rsqrtf(read(p.var, c) + p.eps), read(p.bias, c)};
  }

  template <int kWidth>
  OPGRAFT_DEVICE void apply(const float (&x)[2][kWidth], const Coefficients (&k)[kWidth],
                            float (&y)[1][kWidth]) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      y[0][i] = (x[0][i] - k[i].mean) * k[i].scale + k[i].bias + x[1][i];
    activate(y[0], p.activation);
  }

  Parameters<T> p;
  const T* in[2];
  T* out[1];
};

}  // namespace

void batch_norm(const Call& call) {
  with_gpu_type(call.problem.data_type(), [&](auto type) {
    channel_map::run<decltype(type)>(call, Normalise<decltype(type)>(call));
  });
}

}  // namespace opgraft::cuda

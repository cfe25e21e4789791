// The arithmetic on either side of a softmax's reduction. A score is an element times the scale.
#pragma once

#include <math_constants.h>

#include "device/online_softmax.cuh"

namespace trt_fuse {

// Rounded here, not fused with the subtraction that follows: the largest score less the max must be
// exactly 0, even in a row masked with -FLT_MAX.
__device__ inline float score_of(float x, float scale) { return __fmul_rn(x, scale); }

template <int N>
__device__ Floats<N> scores_of(Floats<N> values, float scale) {
#pragma unroll
  for (float& value : values.items) value = score_of(value, scale);
  return values;
}

// Turns scores into results. A row of -inf has a sum of 0, and so gives NaN, as in ONNX.
class Normalizer {
 public:
  Normalizer() = default;
  __device__ Normalizer(OnlineSoftmax const& row, bool log)
      : max_(row.max), term_(log ? row.log_sum() : fast_reciprocal(row.sum)), log_(log) {}

  __device__ float operator()(float score) const {
    return log_ ? (score - max_) - term_ : fast_exp(score - max_) * term_;
  }

 private:
  float max_;
  float term_;
  bool log_;
};

}  // namespace trt_fuse

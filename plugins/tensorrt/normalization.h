// What the declarations of all normalizations say alike. X is input 0, and beta follows gamma.
#pragma once

#include <cmath>

#include "tensorrt/op.h"

namespace trt_fuse {

inline void check_epsilon(float epsilon) {
  require(std::isfinite(epsilon) && epsilon >= 0, "epsilon must be finite and not negative");
}

inline bool accepts_like_first(int index, Tensors const& inputs) {
  Tensor const input = inputs[index];
  return input.is_linear() && input.is_float() && input.type == inputs[0].type;
}

// Gamma and beta are both FP32, or both of X's type.
inline bool accepts_parameter(int index, int gamma, Tensors const& inputs) {
  Tensor const input = inputs[index];
  return input.is_linear() && input.is_fp32_or(inputs[0].type) && input.type == inputs[gamma].type;
}

inline void check_parameters(int64_t channels, int gamma, Tensors const& inputs) {
  require(channels <= kMaxAxisExtent, "X may have at most 2^30 channels");
  Shape const wanted(&channels, 1);
  require(may_match(inputs[gamma].shape, wanted) && may_match(inputs[gamma + 1].shape, wanted),
          "gamma and beta must have one value for each channel");
}

// At other ranks, the axis that kHWC8 makes innermost is not axis 1.
inline bool may_be_hwc8(Tensor const& x) { return size_of(x.type) == 2 && x.rank() == 4; }

// The extent of X's axis 1. NVIDIA doesn't say whether a kHWC8 tensor's dimensions include the
// padding of its channels, so either is accepted, and gamma tells how many are real.
inline int64_t unpadded_channels(int gamma, Tensors const& inputs) {
  int64_t const extent = inputs[0].shape[1];
  Shape const parameter = inputs[gamma].shape;
  bool const padded = !inputs[0].is_linear() && parameter.size() == 1 && parameter[0] > 0 &&
                      round_up(parameter[0], 8) == extent;
  return padded ? parameter[0] : extent;
}

}  // namespace trt_fuse

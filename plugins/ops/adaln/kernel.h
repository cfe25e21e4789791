// Adaptive normalization over the last axis, after an optional gated residual:
//
//   sum = x + gate * branch
//   modulated = (norm(sum) * gamma + beta) * (1 + scale) + shift
#pragma once

#include "device/element_type.h"
#include "rows/norm.h"
#include "rows/row_layout.h"

namespace trt_fuse {

// Every tensor but x and `modulated` may be null.
struct AdaLnArguments {
  RowLayout layout;  // of x, branch, gate, sum, scale and shift
  void const* x;
  void const* branch;
  void const* gate;
  void const* gamma;  // (channels)
  void const* beta;
  void const* scale;
  void const* shift;
  void* modulated;
  void* sum;
  Norm norm;
  float epsilon;
  float fp8_scale;  // unless it is 0, `modulated` is divided by it and saturated to FP8 E4M3
  ElementType type;
  ElementType parameter_type;   // of gamma and beta: FP32 or `type`
  ElementType modulation_type;  // of gate, scale and shift: FP32 or `type`
};

void adaln(AdaLnArguments const& arguments, cudaStream_t stream);

}  // namespace trt_fuse

// RMSNorm over the last axis of x + residual.
#pragma once

#include "device/element_type.h"
#include "rows/row_layout.h"

namespace trt_fuse {

struct AddRmsNormArguments {
  RowLayout layout;  // of x and residual
  void const* x;
  void const* residual;
  void const* gamma;
  void* normalized;
  void* sum;  // null if nothing reads it
  float epsilon;
  ElementType type;
  ElementType parameter_type;  // FP32 or `type`
};

void add_rmsnorm(AddRmsNormArguments const& arguments, cudaStream_t stream);

}  // namespace trt_fuse

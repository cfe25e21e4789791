// LayerNorm over the last axis of x + residual + bias.
#pragma once

#include "device/element_type.h"
#include "rows/row_layout.h"

namespace trt_fuse {

struct AddLayerNormArguments {
  RowLayout layout;  // of x and residual
  void const* x;
  void const* residual;
  void const* bias;  // (channels), of x's type; may be null
  void const* gamma;
  void const* beta;
  void* normalized;
  void* sum;  // null if nothing reads it
  float epsilon;
  ElementType type;
  ElementType parameter_type;  // FP32 or `type`
};

void add_layernorm(AddLayerNormArguments const& arguments, cudaStream_t stream);

}  // namespace trt_fuse

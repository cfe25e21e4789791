// LayerNorm over the last axis of x + residual + bias.
#pragma once

#include "device/element_type.h"

namespace trt_fuse {

struct AddLayerNormArguments {
  void const* x;  // (rows, channels)
  void const* residual;
  void const* bias;  // (channels), of x's type; may be null
  void const* gamma;
  void const* beta;
  void* normalized;
  void* sum;  // null if nothing reads it
  int64_t rows;
  int channels;
  float epsilon;
  ElementType type;
  ElementType parameter_type;  // FP32 or `type`
};

void add_layernorm(AddLayerNormArguments const& arguments, cudaStream_t stream);

}  // namespace trt_fuse

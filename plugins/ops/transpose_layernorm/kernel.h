// LayerNorm over the channels of (images, channels, pixels), written out channels-last.
#pragma once

#include "device/element_type.h"

namespace trt_fuse {

struct TransposeLayerNormArguments {
  void const* x;
  void const* gamma;
  void const* beta;
  void* normalized;  // (images, pixels, channels)
  void* transposed;  // x in that same layout; null if nothing reads it
  int64_t images;
  int64_t pixels;
  int channels;
  float epsilon;
  ElementType type;
  ElementType parameter_type;  // FP32 or `type`
  bool channels_last;          // x is 16-bit (images, pixels, channels padded to a multiple of 8)
};

void transpose_layernorm(TransposeLayerNormArguments arguments, cudaStream_t stream);

}  // namespace trt_fuse

// softmax(scale * x) along one axis, or its logarithm.
#pragma once

#include "device/element_type.h"

namespace trt_fuse {

struct SoftmaxArguments {
  void const* x;  // (outer, classes, inner)
  void* y;        // the same
  int64_t outer;
  int64_t inner;
  int classes;
  ElementType type;
  float scale;
  bool log;
};

void softmax(SoftmaxArguments const& arguments, cudaStream_t stream);

}  // namespace trt_fuse

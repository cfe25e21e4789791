// value * gelu(gate), where each row of x is the two side by side.
#pragma once

#include "device/element_type.h"

namespace trt_fuse {

enum class GeluApproximation { kNone, kTanh };

struct GeGluArguments {
  void const* x;  // (rows, 2 * columns)
  void* y;        // (rows, columns)
  int64_t rows;
  int columns;
  ElementType type;
  GeluApproximation approximation;
  bool gate_first;
};

void geglu(GeGluArguments const& arguments, cudaStream_t stream);

}  // namespace trt_fuse

#pragma once

#include "device/element_type.h"

namespace trt_fuse {

// For each batch, a (rows, depth) times b (depth, columns). All are dense and row-major.
struct Product {
  void const* a;
  void const* b;
  int64_t batches;
  int rows;
  int columns;
  int depth;
  ElementType type;
  bool b_transposed;  // b is (columns, depth), as PyTorch keeps a linear layer's weight
};

// The build defines it if it has compiled each hopper.cu.
#ifdef TRT_FUSE_SM90A
constexpr bool kHasHopperKernels = true;
#else
constexpr bool kHasHopperKernels = false;
#endif

}  // namespace trt_fuse

#pragma once

#include "device/element_type.h"

namespace trt_fuse {

// Row-major, with `pitch` elements from one row to the next.
struct Matrix {
  void const* data;
  int rows;
  int columns;
  int pitch;
};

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

  // A gated product also multiplies a by `gate`, which is shaped as b. Each tile holds the same
  // columns of both results.
  bool gated = false;
  void const* gate = nullptr;
  bool side_by_side = false;  // b and gate are the halves of one weight

  __host__ __device__ Matrix matrix_a() const { return {a, rows, depth, depth}; }

  // Describes b, or the gate.
  __host__ __device__ Matrix matrix_b(void const* data) const {
    if (b_transposed) return {data, columns, depth, depth};
    return {data, depth, columns, side_by_side ? 2 * columns : columns};
  }
};

// The build defines it if it has compiled each hopper.cu.
#ifdef TRT_FUSE_SM90A
constexpr bool kHasHopperKernels = true;
#else
constexpr bool kHasHopperKernels = false;
#endif

}  // namespace trt_fuse

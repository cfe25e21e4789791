#pragma once

#include <cuda.h>

#include "gemm/product.h"

namespace trt_fuse {

// A box's row is one period of the 128-byte swizzle.
constexpr int kBoxColumns = 64;

// Tells the tensor memory accelerator of a batch of 16-bit matrices, whose rows start at aligned
// vectors. It reads zeros beyond a matrix's edges, and writes nothing there. A box is kBoxColumns
// wide, or half that, with the swizzle to match.
CUtensorMap tensor_map(Matrix const& matrix, int64_t batches, int box_rows, int box_columns);

}  // namespace trt_fuse

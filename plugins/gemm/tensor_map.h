#pragma once

#include <cuda.h>

#include "gemm/product.h"

namespace trt_fuse {

// Tells the tensor memory accelerator of a batch of 16-bit matrices, whose rows start at aligned
// vectors. It reads zeros beyond a matrix's edges, and writes nothing there. A box is 64, 32 or
// 16 columns wide, with the swizzle to match.
CUtensorMap tensor_map(Matrix const& matrix, int64_t batches, int box_rows, int box_columns);

}  // namespace trt_fuse

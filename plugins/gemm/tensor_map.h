#pragma once

#include <cuda.h>

#include <cstdint>

namespace trt_fuse {

// A box's row is one period of the 128-byte swizzle.
constexpr int kBoxColumns = 64;

// Tells the tensor memory accelerator of a batch of dense 16-bit matrices, whose rows are whole
// aligned vectors. It reads zeros beyond a matrix's edges, and writes nothing there.
CUtensorMap tensor_map(void const* data, int64_t batches, int rows, int columns, int box_rows);

}  // namespace trt_fuse

// How the transpose's kernels find their elements.
#pragma once

#include "device/divisor.h"
#include "ops/transpose/kernel.h"

namespace trt_fuse {

// Several axes counted as one. It turns an index below 2^31 into an offset.
struct AxisMap {
  int rank = 0;
  int count = 1;
  int64_t outer_stride = 0;
  Divisor extents[kMaxTransposeRank];  // innermost first
  int64_t strides[kMaxTransposeRank]{};

  void add_outer_axis(int extent, int64_t stride) {
    extents[rank] = Divisor(extent);
    strides[rank++] = outer_stride = stride;
    count *= extent;
  }

  // In place. Several indices share the cost of the loop.
  template <int N>
  __host__ __device__ void to_offsets(int64_t (&values)[N]) const {
    int indices[N];
    for (int i = 0; i < N; ++i) {
      indices[i] = values[i];
      values[i] = 0;
    }
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int axis = 0; axis < rank - 1; ++axis) {
      for (int i = 0; i < N; ++i) {
        auto const [outer, inner] = extents[axis].divide(indices[i]);
        values[i] += inner * strides[axis];
        indices[i] = outer;
      }
    }
    for (int i = 0; i < N; ++i) values[i] += indices[i] * outer_stride;
  }

  __host__ __device__ int64_t offset(int index) const {
    int64_t value[] = {index};
    to_offsets(value);
    return value[0];
  }
};

// A batch of matrices, cut into tiles. Rows are contiguous in x, and columns in y.
struct TransposeTiles {
  struct Tile {
    int row;  // the first
    int column;
    int64_t x_matrix;  // where its matrix starts
    int64_t y_matrix;
  };

  AxisMap x_rows;
  AxisMap y_columns;
  AxisMap x_matrices;
  AxisMap y_matrices;
  int tile_rows = 0;
  int tile_columns = 0;
  Divisor tiles_down;
  Divisor tiles_across;

  __host__ __device__ int rows() const { return x_rows.count; }
  __host__ __device__ int columns() const { return y_columns.count; }

  // Neighbours in y come one after another, so that a sector they share is whole before it leaves
  // the cache.
  __host__ __device__ Tile tile(int index) const {
    auto const [strip, down] = tiles_down.divide(index);
    auto const [matrix, across] = tiles_across.divide(strip);
    return {down * tile_rows, across * tile_columns, x_matrices.offset(matrix),
            y_matrices.offset(matrix)};
  }
};

}  // namespace trt_fuse

// The last axis moves. A block reads a tile along its rows into shared memory, and writes it along
// its columns.
#pragma once

#include "device/block_copy.cuh"
#include "ops/transpose/launch_rule.h"

namespace trt_fuse {

// Rows and columns are single axes of whole vectors. Each thread takes a square, one vector on a
// side, and turns it over in its registers, so every access is 16 bytes wide.
template <class T>
__global__ void __launch_bounds__(kMaxVectorTileThreads)
    transpose_vector_tiles(T const* x, T* y, __grid_constant__ TransposeTiles const tiles) {
  constexpr int kWidth = kVectorWidth<T>;
  int const squares_down = blockDim.x, squares_across = blockDim.y;  // powers of two
  int const across_bits = 31 - __clz(squares_across);
  // Squares above one another are read together, so each gets its own banks.
  int const swizzle_shift = max(31 - __clz(squares_across * kWidth), 3);
  auto const staged = [&](int row, int vector) {
    int const index = (row << across_bits) + vector;
    return dynamic_shared<T>(0) + (index ^ (index >> swizzle_shift & 7)) * kWidth;
  };

  auto const tile = tiles.tile(blockIdx.x);
  int const rows = tiles.rows() - tile.row, columns = tiles.columns() - tile.column;
  int const rank = threadIdx.x + squares_down * threadIdx.y;
  int const first_row = rank >> across_bits, vector = rank & (squares_across - 1);
  int64_t const row_stride = tiles.x_rows.outer_stride;
  T const* source =
      x + tile.x_matrix + (tile.row + first_row) * row_stride + tile.column + vector * kWidth;
  await_previous_kernel(source);
#pragma unroll
  for (int i = 0; i < kWidth; ++i, source += squares_down * row_stride) {
    int const row = first_row + i * squares_down;
    if (row < rows && vector * kWidth < columns) start_vector_copy(staged(row, vector), source);
  }
  await_block_copies();

  int const row = threadIdx.x * kWidth, column = threadIdx.y * kWidth;
  if (row >= rows || column >= columns) return;
  Packed<T> square[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) square[i] = Packed<T>::load(staged(row + i, threadIdx.y));
  int64_t const column_stride = tiles.y_columns.outer_stride;
  T* destination = y + tile.y_matrix + (tile.column + column) * column_stride + tile.row + row;
#pragma unroll
  for (int j = 0; j < kWidth; ++j, destination += column_stride) {
    Array<T, kWidth> turned;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) turned[i] = square[i].elements()[j];
    bit_cast<Packed<T>>(turned).store(destination);
  }
}

// Any extents and alignment, an element at a time. Rows and columns may each be several axes, so
// the block first works out where each starts.
//
// L2 is slow to take part of a sector, so each column's stores start where a sector does. If the
// plan leaves a sector's worth of the staged rows spare, they are the ones above the tile, and each
// column moves up into them. If not, its lanes rotate, and only its two ends are partial.
template <class T, int kHeight>
__global__ void __launch_bounds__(element_tile_threads(sizeof(T), kHeight),
                                  1024 / element_tile_threads(sizeof(T), kHeight))
    transpose_element_tiles(T const* x, T* y, __grid_constant__ TransposeTiles const tiles) {
  constexpr int kSide = kElementTileSide;
  constexpr int kSlots = kHeight * kSide / element_tile_threads(sizeof(T), kHeight);
  constexpr int kSector = kSectorBytes / sizeof(T);
  constexpr int kPadding = sizeof(T) == 2 ? 2 : 1;  // a column then passes through every bank
  __shared__ T staged[kHeight][kSide + kPadding];
  __shared__ int64_t row_starts[kHeight];
  __shared__ int column_starts[kSide];

  // Past the matrix's edge, its last row or column is read again, which needs no branch.
  auto const tile = tiles.tile(blockIdx.x);
  unsigned const rank = threadIdx.x + kSide * threadIdx.y;
  int const spare = kHeight - tiles.tile_rows;
  int const row = max(min(tile.row - spare + int(rank), tiles.rows() - 1), 0);
  int const column = min(tile.column + int(threadIdx.x), tiles.columns() - 1);
  if (rank < kHeight) row_starts[rank] = tiles.x_rows.offset(row);
  if (threadIdx.y == blockDim.y - 1) column_starts[threadIdx.x] = tiles.y_columns.offset(column);
  __syncthreads();
  await_previous_kernel();

  T const* const source = x + tile.x_matrix + column;
  int const first_row = threadIdx.y * kSlots;
  T held[kSlots];
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) held[slot] = source[row_starts[first_row + slot]];
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) staged[first_row + slot][threadIdx.x] = held[slot];
  __syncthreads();

  int const lane = rank % kHeight, first_column = rank / kHeight * kSlots;
  T* const destination = y + tile.y_matrix + tile.row;
  int const columns = tiles.columns() - tile.column - first_column;
  if (lane >= tiles.tile_rows) return;
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    T* const start = destination + column_starts[first_column + slot];
    int const phase = reinterpret_cast<uintptr_t>(start) / sizeof(T) % kSector;
    int const at = spare ? lane - phase : (lane - phase) & (kHeight - 1);
    T const element = staged[at + spare][first_column + slot];
    if (slot < columns && unsigned(tile.row + at) < tiles.rows()) start[at] = element;
  }
}

}  // namespace trt_fuse

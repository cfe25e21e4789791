// A thin matrix, such as an image's three channels: a few long planes on one side, and their
// pixels interleaved on the other. That side is one run, which shared memory holds as it is.
#pragma once

#include "device/block_copy.cuh"
#include "launch_rules/transpose.h"

namespace trt_fuse {

// Calls visit(slot, plane, pixel) for this thread's pieces of the planes, kWidth pixels each. A few
// lanes go along a plane, and the next few take the next, which spreads a warp over the banks.
template <int kWidth, class Visitor>
__device__ void for_plane_pieces(Divisor const& planes, int pixels, Visitor visit) {
  constexpr unsigned kLanes = plane_lanes(kWidth);
#pragma unroll
  for (int slot = 0; slot < plane_slots(kWidth); ++slot) {
    unsigned const piece = slot * kSmallBlockThreads + threadIdx.y;
    auto const [stretch, plane] = planes.divide(piece / kLanes);
    int const pixel = (stretch * kLanes + piece % kLanes) * kWidth;
    if (pixel < pixels) visit(slot, plane, pixel);
  }
}

// The planes are the matrix's rows.
template <class T, int kWidth>
__global__ void __launch_bounds__(kSmallBlockThreads)
    interleave_planes(T const* x, T* y, __grid_constant__ TransposeTiles const tiles) {
  auto const tile = tiles.tile(blockIdx.x);
  int const planes = tiles.rows();
  int const pixels = min(tiles.tile_columns, tiles.columns() - tile.column);
  T const* const source = x + tile.x_matrix + tile.column;
  T* const destination = y + tile.y_matrix + tile.column * planes;
  T* const staged = dynamic_shared<T>(0) + vector_phase(destination);
  await_previous_kernel(source);

  Packed<T, kWidth> held[plane_slots(kWidth)];
  for_plane_pieces<kWidth>(tiles.x_rows.extents[0], pixels, [&](int slot, int plane, int pixel) {
    held[slot] = Packed<T, kWidth>::load(source + plane * tiles.x_rows.outer_stride + pixel);
  });
  for_plane_pieces<kWidth>(tiles.x_rows.extents[0], pixels, [&](int slot, int plane, int pixel) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      staged[(pixel + i) * planes + plane] = held[slot].elements()[i];
  });
  __syncthreads();
  copy_out(destination, staged, pixels * planes);
}

// The planes are the matrix's columns.
template <class T, int kWidth>
__global__ void __launch_bounds__(kSmallBlockThreads)
    separate_planes(T const* x, T* y, __grid_constant__ TransposeTiles const tiles) {
  auto const tile = tiles.tile(blockIdx.x);
  int const planes = tiles.columns();
  int const pixels = min(tiles.tile_rows, tiles.rows() - tile.row);
  T const* const source = x + tile.x_matrix + tile.row * planes;
  T* const destination = y + tile.y_matrix + tile.row;
  T* const staged = dynamic_shared<T>(0) + vector_phase(source);
  await_previous_kernel(source);

  start_copy_in(staged, source, pixels * planes);
  await_block_copies();
  for_plane_pieces<kWidth>(tiles.y_columns.extents[0], pixels, [&](int, int plane, int pixel) {
    Array<T, kWidth> piece;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) piece[i] = staged[(pixel + i) * planes + plane];
    bit_cast<Packed<T, kWidth>>(piece).store(destination + plane * tiles.y_columns.outer_stride +
                                             pixel);
  });
}

}  // namespace trt_fuse

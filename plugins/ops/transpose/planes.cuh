// A thin matrix, such as an image's three channels: a few long planes on one side, and their
// pixels interleaved on the other. That side is one run, which shared memory holds as it is.
#pragma once

#include "device/block_copy.cuh"
#include "ops/transpose/launch_rule.h"

namespace trt_fuse {

// A thread's piece of a plane. A few lanes cover a stretch of one plane and the next few take the
// next, which spreads a warp over the banks.
template <class T, bool kVectorized>
class PlanePiece {
 public:
  static constexpr int kWidth = plane_piece_pixels(kVectorized, sizeof(T));
  static constexpr unsigned kLanes = plane_lanes(kVectorized);
  using Pixels = Array<T, kWidth>;

  __device__ PlanePiece(int slot, AxisMap const& planes) : planes_(planes.count) {
    unsigned const index = slot * kSmallBlockThreads + threadIdx.y;
    auto const [stretch, plane] = planes.extents[0].divide(index / kLanes);
    first_ = stretch * kLanes * kWidth + index % kLanes * (kVectorized ? kWidth : 1);
    plane_ = plane;
    plane_start_ = plane * planes.outer_stride;
  }

  // Past the end, the last pixels are read again, so that no load waits behind a branch.
  __device__ Pixels load_planar(T const* tile, int count) const {
    T const* const plane = tile + plane_start_;
    if constexpr (kVectorized) {
      return Packed<T>::load(plane + min(first_, count - kWidth)).elements();
    } else {
      Pixels pixels;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) pixels[i] = plane[min(pixel(i), count - 1)];
      return pixels;
    }
  }

  __device__ void store_planar(T* tile, int count, Pixels const& pixels) const {
    T* const plane = tile + plane_start_;
    if constexpr (kVectorized) {
      if (first_ < count) bit_cast<Packed<T>>(pixels).store(plane + first_);
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (pixel(i) < count) plane[pixel(i)] = pixels[i];
      }
    }
  }

  // Shared memory has room for every piece, even those past the tile's end.
  __device__ int interleaved_index(int i) const { return pixel(i) * planes_ + plane_; }

 private:
  __device__ int pixel(int i) const { return first_ + i * (kVectorized ? 1 : int{kLanes}); }

  int planes_;
  int plane_;
  int first_;
  int64_t plane_start_;
};

// The planes are the matrix's rows.
template <class T, bool kVectorized>
__global__ void __launch_bounds__(kSmallBlockThreads, 8)
    interleave_planes(T const* x, T* y, __grid_constant__ TransposeTiles const tiles) {
  using Piece = PlanePiece<T, kVectorized>;
  auto const tile = tiles.tile(blockIdx.x);
  int const count = min(tiles.tile_columns, tiles.columns() - tile.column);
  T const* const source = x + tile.x_matrix + tile.column;
  T* const destination = y + tile.y_matrix + tile.column * tiles.rows();
  T* const staged = dynamic_shared<T>(0) + vector_phase(destination);
  await_previous_kernel(source);

  typename Piece::Pixels held[kPlaneSlots];
#pragma unroll
  for (int slot = 0; slot < kPlaneSlots; ++slot) {
    held[slot] = Piece(slot, tiles.x_rows).load_planar(source, count);
  }
#pragma unroll
  for (int slot = 0; slot < kPlaneSlots; ++slot) {
    Piece const piece(slot, tiles.x_rows);
#pragma unroll
    for (int i = 0; i < Piece::kWidth; ++i) staged[piece.interleaved_index(i)] = held[slot][i];
  }
  __syncthreads();
  copy_out(destination, staged, count * tiles.rows());
}

// The planes are the matrix's columns.
template <class T, bool kVectorized>
__global__ void __launch_bounds__(kSmallBlockThreads)
    separate_planes(T const* x, T* y, __grid_constant__ TransposeTiles const tiles) {
  using Piece = PlanePiece<T, kVectorized>;
  auto const tile = tiles.tile(blockIdx.x);
  int const count = min(tiles.tile_rows, tiles.rows() - tile.row);
  T const* const source = x + tile.x_matrix + tile.row * tiles.columns();
  T* const staged = dynamic_shared<T>(0) + vector_phase(source);
  await_previous_kernel(source);
  start_copy_in(staged, source, count * tiles.columns());
  await_block_copies();

#pragma unroll
  for (int slot = 0; slot < kPlaneSlots; ++slot) {
    Piece const piece(slot, tiles.y_columns);
    typename Piece::Pixels pixels;
#pragma unroll
    for (int i = 0; i < Piece::kWidth; ++i) pixels[i] = staged[piece.interleaved_index(i)];
    piece.store_planar(y + tile.y_matrix + tile.row, count, pixels);
  }
}

}  // namespace trt_fuse

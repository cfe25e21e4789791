#pragma once

#include <array>
#include <numeric>
#include <span>

#include "device/divisor.h"
#include "device/gpu.h"
#include "device/launch_shape.h"
#include "gemm/product.h"

namespace trt_fuse {

// What a block computes at a time. A gated tile's width counts both products' columns.
constexpr int kTileRows = 128;
constexpr int kWarpgroupRows = 64;
constexpr int kPortableTileColumns = 128;
inline constexpr std::array kHopperTileWidths{64, 80, 96, 128, 160, 192, 256};
inline constexpr std::array kGatedTileWidths{128, 256};

namespace hopper {
constexpr int kSliceDepth = 64;  // of one stage of the ring
constexpr int kBoxColumns = 64;  // TMA's widest box: one period of the 128-byte swizzle

// The widest box that fits into a tile a whole number of times.
constexpr int box_width(int tile_columns) { return std::gcd(tile_columns, kBoxColumns); }
}  // namespace hopper

constexpr int kPortableThreads = 128;
constexpr int kHopperThreads = 384;  // a warpgroup that loads, and two that multiply

struct TilePlace {
  int batch;
  int row;
  int column;
};

// Tiles are numbered down a band of rows and then along it, so that those in progress at one time
// share few rows of a and columns of b, which then come from L2.
struct TileOrder {
  int tile_rows;     // of a whole cluster
  int tile_columns;  // of the result
  int row_tiles;
  int column_tiles;
  int count;
  Divisor batch_tiles, band_tiles;
  Divisor height, last_height;  // of a band, in tiles

  __host__ __device__ TilePlace place(int tile) const {
    auto const [batch, in_batch] = batch_tiles.divide(tile);
    auto const [band, in_band] = band_tiles.divide(in_batch);
    int const top = band * height.divisor;
    auto const [column, row] = int(top + height.divisor) < row_tiles ? height.divide(in_band)
                                                                     : last_height.divide(in_band);
    return {batch, (top + row) * tile_rows, column * tile_columns};
  }
};

// A block's tile, and what its cluster does: it stacks blocks or splits the depth, never both.
// Each stacked block must have rows of its own.
struct Tiling {
  int rows;
  int columns;
  int stacked_blocks = 1;
  int depth_parts = 1;

  int cluster_blocks() const { return stacked_blocks * depth_parts; }
};

struct ProductPlan {
  bool hopper;
  bool aligned;  // every row of a and b starts a 16-byte vector
  LaunchShape shape;
  TileOrder order;
  Tiling tiling;
};

// `widths` are those of the tiles that the op has compiled for Hopper.
ProductPlan plan_launch(Product const& product, Gpu const& gpu, std::span<int const> widths,
                        bool has_hopper_kernels = kHasHopperKernels);

// The plan for a given tiling, which is how a sweep times them all.
ProductPlan plan_for_hopper(Product const& product, Gpu const& gpu, Tiling const& tiling);

}  // namespace trt_fuse

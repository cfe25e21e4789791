#pragma once

#include <array>
#include <span>

#include "device/gpu.h"
#include "device/launch_shape.h"
#include "gemm/product.h"

namespace trt_fuse {

// What a block computes at a time. A gated tile's width counts both products' columns.
constexpr int kTileRows = 128;
constexpr int kWarpgroupRows = 64;
constexpr int kPortableTileColumns = 128;
inline constexpr std::array kHopperTileWidths{64, 96, 128, 160, 192, 256};
inline constexpr std::array kGatedTileWidths{128, 256};

namespace hopper {
constexpr int kSliceDepth = 64;  // of one stage of the ring
}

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
  int band;  // in tiles
  int count;

  __host__ __device__ TilePlace place(int tile) const {
    int const in_batch = tile % (row_tiles * column_tiles);
    int const top = in_batch / (band * column_tiles) * band;
    int const in_band = in_batch - top * column_tiles;
    int const height = row_tiles - top < band ? row_tiles - top : band;
    return {tile / (row_tiles * column_tiles), (top + in_band % height) * tile_rows,
            in_band / height * tile_columns};
  }
};

// A block's tile, and what its cluster does: it stacks blocks or splits the depth, never both.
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

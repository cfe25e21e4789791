#pragma once

#include <array>

#include "device/gpu.h"
#include "device/launch_shape.h"
#include "gemm/product.h"

namespace trt_fuse {

// What a block computes at a time.
constexpr int kTileRows = 128;
constexpr int kPortableTileColumns = 128;
inline constexpr std::array kHopperTileWidths{64, 256};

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
  int tile_rows;  // of a whole cluster
  int tile_columns;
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

struct ProductPlan {
  bool hopper;
  bool aligned;  // every row of a and b starts a 16-byte vector
  LaunchShape shape;
  TileOrder order;
};

// The loss keeps to the widest, since it stores a number for each row of each tile.
enum class TileWidths { kAny, kWidest };

ProductPlan plan_launch(Product const& product, Gpu const& gpu, TileWidths widths,
                        bool has_hopper_kernels = kHasHopperKernels);

}  // namespace trt_fuse

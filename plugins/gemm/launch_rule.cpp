#include "gemm/launch_rule.h"

#include <stdexcept>

#include "device/launch_sizes.h"

namespace trt_fuse {
namespace {

TileOrder order_of(Product const& product, int tile_rows, int tile_columns) {
  constexpr int kBandRows = 2048;
  int const row_tiles = ceil_div(product.rows, tile_rows);
  int const column_tiles = ceil_div(product.columns, tile_columns);
  int64_t const count = product.batches * row_tiles * column_tiles;
  if (count > 1 << 30) throw std::invalid_argument("the product has more than 2^30 tiles");
  return {
      tile_rows, tile_columns, row_tiles, column_tiles, std::min(kBandRows / tile_rows, row_tiles),
      int(count)};
}

// A narrow tile is a quarter of the work in half the time, so it pays if wide ones leave the GPU
// idle.
int tile_columns_for(Product const& product, Gpu const& gpu, TileWidths widths) {
  auto const [narrow, wide] = kHopperTileWidths;
  auto const waves = [&](int columns) {
    int64_t const row_tiles = product.batches * ceil_div(product.rows, kTileRows);
    return ceil_div(row_tiles * ceil_div(product.columns, columns), gpu.multiprocessors);
  };
  return widths == TileWidths::kAny && waves(narrow) <= 2 * waves(wide) ? narrow : wide;
}

}  // namespace

ProductPlan plan_launch(Product const& product, Gpu const& gpu, TileWidths widths,
                        bool has_hopper_kernels) {
  int const width = vector_width(product.type);
  bool const aligned = vector_aligned(product.a, product.b) && product.depth % width == 0 &&
                       (product.b_transposed || product.columns % width == 0);
  bool const hopper = has_hopper_kernels && gpu.arch == 90 && gpu.runs_sm90_code && aligned &&
                      product.depth > 0 && product.type != ElementType::kFloat32;
  if (!hopper) {
    TileOrder const order = order_of(product, kTileRows, kPortableTileColumns);
    return {false, aligned, {order.count, {.teams = kPortableThreads}}, order};
  }
  // Two blocks, one above the other, load b once for both. That pays in a wide product, unless it
  // adds many idle rows.
  int const row_tiles = ceil_div(product.rows, kTileRows);
  int const tile_columns = tile_columns_for(product, gpu, widths);
  bool const wide = tile_columns == kHopperTileWidths.back() && product.columns >= 4 * tile_columns;
  int const cluster = wide && (row_tiles % 2 == 0 || row_tiles > 16) ? 2 : 1;
  TileOrder const order = order_of(product, cluster * kTileRows, tile_columns);
  int const clusters = std::min(order.count, gpu.multiprocessors / cluster);
  return {
      true,
      true,
      {.blocks = clusters * cluster, .block = {.teams = kHopperThreads}, .cluster_blocks = cluster},
      order};
}

}  // namespace trt_fuse

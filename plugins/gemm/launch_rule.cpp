#include "gemm/launch_rule.h"

#include <stdexcept>

#include "device/launch_sizes.h"

namespace trt_fuse {
namespace {

TileOrder order_of(Product const& product, Tiling const& tiling) {
  constexpr int kBandRows = 2048;
  int const tile_rows = tiling.rows * tiling.stacked_blocks;
  int const tile_columns = product.gated ? tiling.columns / 2 : tiling.columns;
  int const row_tiles = ceil_div(product.rows, tile_rows);
  int const column_tiles = ceil_div(product.columns, tile_columns);
  int64_t const count = product.batches * row_tiles * column_tiles;
  if (count > 1 << 30) throw std::invalid_argument("the product has more than 2^30 tiles");
  return {
      tile_rows, tile_columns, row_tiles, column_tiles, std::min(kBandRows / tile_rows, row_tiles),
      int(count)};
}

// Estimates a tiling's time in nanoseconds, less what all tilings share. The constants were fitted
// to a sweep of every tiling over some 60 products of UNets, FLUX and Llama, on an H100.
double estimated_time(Product const& product, Gpu const& gpu, Tiling const& tiling) {
  int const parts = tiling.depth_parts;
  int const loaded_rows = std::min(tiling.rows, product.rows);
  int const loaded_columns = product.b_transposed ? tiling.columns : round_up(tiling.columns, 64);
  double const to_multiply = 0.02 * tiling.rows * tiling.columns;
  double const to_load = 0.84 * (loaded_rows + loaded_columns) + 70;
  int const slices = ceil_div(ceil_div(product.depth, hopper::kSliceDepth), parts);
  double const epilogue = 7.6 * tiling.columns + 860;
  int64_t const waves =
      ceil_div(int64_t{order_of(product, tiling).count} * parts, gpu.multiprocessors);
  int const sums_sent = tiling.rows * tiling.columns * (parts - 1) / parts;
  double const to_add_parts = parts > 1 ? 1500 + 0.013 * sums_sent : 0;
  // Narrow tiles read more shared memory for each product, which shows once the whole GPU is busy.
  double const slowdown = waves > 1 && tiling.columns <= 128 ? 1.08 : 1;
  return waves * slowdown * (slices * std::max(to_multiply, to_load) + epilogue) + to_add_parts;
}

// All of a split product's clusters must run at once. The GPU's multiprocessors come in groups of
// uneven size, so clusters of four can't use them all.
bool can_split(Product const& product, Gpu const& gpu, Tiling const& tiling) {
  int const parts = tiling.depth_parts;
  int const usable = parts > 2 ? gpu.multiprocessors * 10 / 11 : gpu.multiprocessors;
  return order_of(product, tiling).count <= usable / parts &&
         product.depth >= parts * hopper::kSliceDepth;
}

Tiling choose_tiling(Product const& product, Gpu const& gpu, std::span<int const> widths) {
  Tiling best{kTileRows, widths.back()};
  int const tiles = order_of(product, best).count;
  if (tiles < 16 * gpu.multiprocessors) {  // with more waves, the last one hardly matters
    double least = estimated_time(product, gpu, best);
    for (int const rows : {kWarpgroupRows, kTileRows}) {
      for (int const columns : widths) {
        for (int const parts : {1, 2, 4}) {
          Tiling const candidate{.rows = rows, .columns = columns, .depth_parts = parts};
          if (parts > 1 && !can_split(product, gpu, candidate)) continue;
          double const time = estimated_time(product, gpu, candidate);
          if (time < least) best = candidate, least = time;
        }
      }
    }
  }
  if (best.depth_parts > 1) return best;

  // Two blocks, one above the other, load b once for both, which saves power in a long product.
  // With an odd number of rows of tiles, some would be idle.
  int const row_tiles = ceil_div(product.rows, best.rows);
  if (tiles > gpu.multiprocessors && row_tiles % 2 == 0) best.stacked_blocks = 2;
  return best;
}

}  // namespace

ProductPlan plan_for_hopper(Product const& product, Gpu const& gpu, Tiling const& tiling) {
  TileOrder const order = order_of(product, tiling);
  int const cluster = tiling.cluster_blocks();
  // A cluster that splits the depth takes a single tile.
  int const clusters =
      tiling.depth_parts > 1 ? order.count : std::min(order.count, gpu.multiprocessors / cluster);
  LaunchShape const shape{
      .blocks = clusters * cluster, .block = {.teams = kHopperThreads}, .cluster_blocks = cluster};
  return {true, true, shape, order, tiling};
}

ProductPlan plan_launch(Product const& product, Gpu const& gpu, std::span<int const> widths,
                        bool has_hopper_kernels) {
  int const width = vector_width(product.type);
  bool const aligned = vector_aligned(product.a, product.b, product.gate) &&
                       product.depth % width == 0 &&
                       (product.b_transposed || product.columns % width == 0);
  bool const hopper = has_hopper_kernels && gpu.arch == 90 && gpu.runs_sm90_code && aligned &&
                      product.depth > 0 && product.type != ElementType::kFloat32;
  if (hopper) return plan_for_hopper(product, gpu, choose_tiling(product, gpu, widths));
  Tiling const tiling{kTileRows, kPortableTileColumns};
  TileOrder const order = order_of(product, tiling);
  return {false, aligned, {order.count, {.teams = kPortableThreads}}, order, tiling};
}

}  // namespace trt_fuse

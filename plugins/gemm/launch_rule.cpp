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
  int const height = std::min(kBandRows / tile_rows, row_tiles);
  return {tile_rows,
          tile_columns,
          row_tiles,
          column_tiles,
          int(count),
          Divisor(row_tiles * column_tiles),
          Divisor(height * column_tiles),
          Divisor(height),
          Divisor((row_tiles - 1) % height + 1)};
}

// TMA makes a request for each row of a box, so narrow boxes take this many times more.
int requests_of_b(Product const& product, Tiling const& tiling) {
  return product.b_transposed ? 1 : hopper::kBoxColumns / hopper::box_width(tiling.columns);
}

// Two blocks, one above the other, load b once for both. That saves power in a long product, and
// requests with narrow boxes, but makes them wait for each other.
Tiling stacked_if_useful(Product const& product, Gpu const& gpu, Tiling tiling) {
  TileOrder const order = order_of(product, tiling);
  bool const gains = order.count > gpu.multiprocessors || requests_of_b(product, tiling) > 1;
  if (gains && tiling.depth_parts == 1 && order.row_tiles % 2 == 0) tiling.stacked_blocks = 2;
  return tiling;
}

// Estimates a tiling's time in nanoseconds, less what all tilings share. The constants were fitted
// to a sweep of every tiling over 140 products of UNets, diffusion transformers and Llama, in both
// layouts of b, on an H200.
double estimated_time(Product const& product, Gpu const& gpu, Tiling const& tiling) {
  auto const [rows, columns, stacked, parts] = tiling;
  int const loaded_rows = std::min(rows, product.rows), requests = requests_of_b(product, tiling);
  double const to_multiply = 0.0184 * rows * (columns + 26.1);
  double const to_load = 1.16 * (loaded_rows + columns);
  double const to_request = requests > 1 ? 1.42 * (loaded_rows + columns * requests / stacked) : 0;
  int const slices = ceil_div(ceil_div(product.depth, hopper::kSliceDepth), parts);
  int64_t const blocks = int64_t{order_of(product, tiling).count} * tiling.cluster_blocks();
  int64_t const waves = ceil_div(blocks, gpu.multiprocessors);
  // Narrow tiles read more shared memory for each product, which shows once the whole GPU is busy.
  double const slowdown = waves > 1 && columns < 128 ? 1.0546 : 1;
  double const main_loop = slowdown * waves * slices * std::max({to_multiply, to_load, to_request});

  double const columns_of_b = (product.gated ? 2.0 : 1.0) * product.columns;
  double const to_read_operands =
      0.000363 * product.batches * (product.rows + columns_of_b) * product.depth;
  double const epilogue = 0.0461 * rows * columns + 143;
  double const to_add_parts = (parts - 1) * (91.3 + 0.256 * rows * columns / parts);
  return std::max(main_loop, to_read_operands) + waves * epilogue + to_add_parts;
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
  Tiling const largest{kTileRows, widths.back()};
  Tiling best = stacked_if_useful(product, gpu, largest);
  // With this many waves, the last one hardly matters.
  if (order_of(product, largest).count >= 16 * gpu.multiprocessors) return best;

  double least = estimated_time(product, gpu, best);
  for (int const rows : {kTileRows, kWarpgroupRows}) {
    for (int const columns : widths) {
      for (int const parts : {1, 2, 4}) {
        Tiling const candidate = stacked_if_useful(
            product, gpu, {.rows = rows, .columns = columns, .depth_parts = parts});
        if (parts > 1 && !can_split(product, gpu, candidate)) continue;
        double const time = estimated_time(product, gpu, candidate);
        if (time < least) best = candidate, least = time;
      }
    }
  }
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

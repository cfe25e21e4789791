#include "ops/transpose/launch_rule.h"

#include <optional>

namespace trt_fuse {
namespace {

using Arguments = TransposeArguments;
using Axis = Arguments::Axis;

constexpr int kVectorTileBytes = 16 * 1024;
// A side of fewer vectors than this is thin.
constexpr int kLeastSideVectors = 4;
// A tile of fewer elements leaves too many threads idle.
constexpr int kLeastTileElements = 1024;

// Drops axes of one element, and merges those that are neighbours in x too. One always remains.
Arguments collapsed(Arguments const& args) {
  Arguments result{args.x, args.y, args.element_bytes};
  for (Axis const& axis : std::span(args.axes).first(args.rank)) {
    if (axis.extent == 1) continue;
    Axis* const inner = result.rank > 0 ? &result.axes[result.rank - 1] : nullptr;
    if (inner && axis.stride == inner->extent * inner->stride) {
      inner->extent *= axis.extent;
    } else {
      result.axes[result.rank++] = axis;
    }
  }
  if (result.rank == 0) result.axes[result.rank++] = {1, 1};
  return result;
}

// The most bytes, up to a vector's, that divide every run of x along `contiguous` and its address.
int x_alignment(Arguments const& args, int contiguous) {
  uintptr_t bits = kVectorBytes | reinterpret_cast<uintptr_t>(args.x);
  for (int i = 0; i < args.rank; ++i) {
    bits |= (i == contiguous ? args.axes[i].extent : args.axes[i].stride) * args.element_bytes;
  }
  return 1 << std::countr_zero(bits);
}

// The same for y's innermost axis.
int y_alignment(Arguments const& args) {
  return 1 << std::countr_zero(kVectorBytes | reinterpret_cast<uintptr_t>(args.y) |
                               args.axes[0].extent * args.element_bytes);
}

// If the last axis stays, neighbours along it can move as one larger element.
Arguments widened(Arguments args) {
  if (args.axes[0].stride != 1) return args;
  int const factor = std::min(x_alignment(args, 0), y_alignment(args)) / args.element_bytes;
  if (factor <= 1) return args;
  args.element_bytes *= factor;
  args.axes[0].extent /= factor;
  for (int i = 1; i < args.rank; ++i) args.axes[i].stride /= factor;
  return collapsed(args);
}

std::optional<int> axis_with_stride(Arguments const& args, int64_t stride) {
  for (int i = 0; i < args.rank; ++i) {
    if (args.axes[i].stride == stride) return i;
  }
  return {};
}

// Sees the tensor as matrices whose rows are y's innermost axis, and columns x's. Each side takes
// in further axes, while they keep it contiguous, until it is `wanted_side` long.
TransposeTiles as_matrices(Arguments const& args, int wanted_side) {
  std::array<int64_t, kMaxTransposeRank> y_strides{1};
  for (int i = 1; i < args.rank; ++i) y_strides[i] = y_strides[i - 1] * args.axes[i - 1].extent;

  TransposeTiles tiles;
  std::array<bool, kMaxTransposeRank> taken{};
  auto const grow_rows = [&] {
    int const i = tiles.x_rows.rank;
    if (tiles.rows() >= wanted_side || i == args.rank || taken[i]) return false;
    tiles.x_rows.add_outer_axis(args.axes[i].extent, args.axes[i].stride);
    return taken[i] = true;
  };
  auto const grow_columns = [&] {
    std::optional<int> const i = axis_with_stride(args, tiles.columns());
    if (tiles.columns() >= wanted_side || !i || taken[*i]) return false;
    tiles.y_columns.add_outer_axis(args.axes[*i].extent, y_strides[*i]);
    return taken[*i] = true;
  };
  for (bool grew = true; grew;) {  // the shorter side has first choice
    grew = tiles.rows() <= tiles.columns() ? grow_rows() || grow_columns()
                                           : grow_columns() || grow_rows();
  }
  for (int i = 0; i < args.rank; ++i) {
    if (taken[i]) continue;
    tiles.x_matrices.add_outer_axis(args.axes[i].extent, args.axes[i].stride);
    tiles.y_matrices.add_outer_axis(args.axes[i].extent, y_strides[i]);
  }
  return tiles;
}

// Completes a plan with a block for each tile of this size, which may move up by `spare_rows`.
TransposePlan tiled(TransposePlan plan, int tile_rows, int tile_columns, int spare_rows = 0) {
  TransposeTiles& tiles = plan.tiles;
  tiles.tile_rows = tile_rows;
  tiles.tile_columns = tile_columns;
  tiles.tiles_down = Divisor(ceil_div(tiles.rows() + spare_rows, tile_rows));
  tiles.tiles_across = Divisor(ceil_div(tiles.columns(), tile_columns));
  plan.shape.blocks =
      tiles.tiles_down.divisor * tiles.tiles_across.divisor * tiles.x_matrices.count;
  return plan;
}

TransposePlan plan_vector_tiles(TransposeTiles const& matrices, int element_bytes) {
  int const width = kVectorBytes / element_bytes;
  int const square_bytes = width * kVectorBytes;
  int const threads = std::min(kVectorTileBytes / square_bytes, kMaxVectorTileThreads);
  int const all_down = matrices.rows() / width, all_across = matrices.columns() / width;

  // Sides start at 128 bytes. The one that doubles is the one that overhangs less, or the shorter.
  int down = clamped(ceil_power_of_two(all_down), 1, 8);
  int across = clamped(ceil_power_of_two(all_across), 1, 8);
  while (down * across < threads && (down < all_down || across < all_across)) {
    int64_t const taller = int64_t{round_up(all_down, 2 * down)} * round_up(all_across, across);
    int64_t const wider = int64_t{round_up(all_down, down)} * round_up(all_across, 2 * across);
    bool const prefers_taller = taller == wider ? down <= across : taller < wider;
    (down < all_down && (prefers_taller || across >= all_across) ? down : across) *= 2;
  }
  return tiled({.walk = TransposeWalk::kVectorTiles,
                .shape = {.block = {down, across}, .shared_bytes = down * across * square_bytes},
                .element_bytes = element_bytes,
                .vectorized = true,
                .tiles = matrices},
               down * width, across * width);
}

int most_planes(bool vectorized) { return vectorized ? 32 : 16; }

TransposePlan plan_planes(TransposeWalk walk, TransposeTiles const& matrices, int element_bytes,
                          bool vectorized) {
  bool const interleaves = walk == TransposeWalk::kInterleave;
  int const planes = interleaves ? matrices.rows() : matrices.columns();
  int const stretch = plane_lanes(vectorized) * plane_piece_pixels(vectorized, element_bytes);
  int const stretches = kSmallBlockThreads * kPlaneSlots / plane_lanes(vectorized);
  int const pixels = stretches / planes * stretch;
  int const staged = round_up(stretches, planes) * stretch;
  return tiled({.walk = walk,
                .shape = {.block = {.teams = kSmallBlockThreads},
                          .shared_bytes = staged * element_bytes + kVectorBytes},
                .element_bytes = element_bytes,
                .vectorized = vectorized,
                .tiles = matrices},
               interleaves ? planes : pixels, interleaves ? pixels : planes);
}

std::optional<TransposePlan> plan_tiles(Arguments const& args) {
  std::optional<int> const contiguous = axis_with_stride(args, 1);
  if (!contiguous || *contiguous == 0) return {};
  int const bytes = args.element_bytes;
  bool const x_vectors = x_alignment(args, *contiguous) == kVectorBytes;
  bool const y_vectors = y_alignment(args) == kVectorBytes;

  TransposeTiles const single = as_matrices(args, 2);  // one axis on each side
  int const rows = single.rows(), columns = single.columns();
  if (x_vectors && y_vectors &&
      std::min(rows, columns) >= kLeastSideVectors * kVectorBytes / bytes) {
    return plan_vector_tiles(single, bytes);
  }
  if (bytes == kVectorBytes) return {};

  if (rows * columns >= kLeastTileElements) {
    if (rows <= most_planes(x_vectors) && single.y_columns.outer_stride == rows) {
      return plan_planes(TransposeWalk::kInterleave, single, bytes, x_vectors);
    }
    if (columns <= most_planes(y_vectors) && single.x_rows.outer_stride == columns) {
      return plan_planes(TransposeWalk::kSeparate, single, bytes, y_vectors);
    }
  }

  int const side = kElementTileSide;
  TransposeTiles const grouped = as_matrices(args, 4 * side);
  if (std::min(grouped.rows(), side) * std::min(grouped.columns(), side) < kLeastTileElements) {
    return {};
  }
  bool const splits_sectors =
      grouped.rows() >= 4 * side && grouped.rows() * int64_t{bytes} % kSectorBytes;
  // For 16-bit elements a spare sector costs more than it saves, and a taller tile helps instead.
  int const height = splits_sectors ? tall_tile_height(bytes) : side;
  int const spare = splits_sectors && bytes >= 4 ? kSectorBytes / bytes : 0;
  return tiled({.walk = TransposeWalk::kElementTiles,
                .shape = {.block = {side, element_tile_threads(bytes, height) / side}},
                .element_bytes = bytes,
                .tiles = grouped},
               height - spare, side, spare);
}

TransposePlan plan_gather(Arguments const& args) {
  int const width = kVectorBytes / args.element_bytes;
  bool const vectorized = width > 1 && args.axes[0].extent >= width && vector_aligned(args.y);
  int const per_thread = vectorized ? kGatherVectorSlots * width : kGatherSlots;
  TransposePlan plan{.walk = TransposeWalk::kGather,
                     .shape = {.blocks = ceil_div(args.elements(), kSmallBlockThreads * per_thread),
                               .block = {.teams = kSmallBlockThreads}},
                     .element_bytes = args.element_bytes,
                     .vectorized = vectorized};
  for (Axis const& axis : std::span(args.axes).first(args.rank)) {
    plan.sources.add_outer_axis(axis.extent, axis.stride);
  }
  return plan;
}

}  // namespace

TransposePlan plan_launch(Arguments const& args) {
  Arguments const simplest = widened(collapsed(args));
  std::optional<TransposePlan> const tiles = plan_tiles(simplest);
  return tiles ? *tiles : plan_gather(simplest);
}

std::array<Arguments, 2> halves_of(Arguments const& args) {
  Arguments first = collapsed(args), second = first;
  int const outermost = first.rank - 1;
  auto const [extent, stride] = first.axes[outermost];
  int64_t const cut = floor_power_of_two(extent - 1);  // which keeps the second half's alignment
  first.axes[outermost].extent = cut;
  second.axes[outermost].extent = extent - cut;
  second.x = static_cast<char const*>(args.x) + cut * stride * args.element_bytes;
  second.y = static_cast<char*>(args.y) + first.elements() * args.element_bytes;
  return {first, second};
}

}  // namespace trt_fuse

#include "ops/transpose_layernorm/launch_rule.h"

#include "device/launch_sizes.h"

namespace trt_fuse {
namespace {

using LayerNorm = TransposeLayerNormArguments;

TileLayout layout_of(LayerNorm const& args, int tile_pixels, int cluster_blocks) {
  int const width = vector_width(args.type);
  int64_t const row = args.channels_last ? round_up(args.channels, width) : args.channels;
  return {
      .tiles_per_image = Divisor(clamped(ceil_div(args.pixels, tile_pixels), 1, INT32_MAX)),
      .image_stride = row * args.pixels,
      .channel_stride = args.channels_last ? 1 : args.pixels,
      .pixel_stride = args.channels_last ? row : 1,
      .block_channels = round_up(ceil_div(args.channels, cluster_blocks), width),
      .inverse_channels = 1.0f / args.channels,
  };
}

// Teams get as many layers as their channels need, and small ones share a block.
std::optional<LayerNormPlan> plan_held(LayerNorm const& args, Gpu const& gpu, ThreadTile tile,
                                       int lanes, int least_teams, int cluster = 1) {
  int const block_channels = std::min(layout_of(args, 1, cluster).block_channels, args.channels);
  int const layers = ceil_div(block_channels, tile.channels * lanes);
  int const teams =
      std::max<int>(least_teams, floor_power_of_two(kSmallBlockThreads / (lanes * layers)));
  if (layers > kMaxLayers || lanes * teams * layers > tile.max_block_threads()) return std::nullopt;
  if (layers > 1 && layers * teams > kMaxTeamLayers) return std::nullopt;
  if (cluster > 1 && cluster * teams > kMaxClusterTeams) return std::nullopt;

  int const pixels = teams * tile.pixels;
  TileLayout layout = layout_of(args, pixels, cluster);
  if (tile.access == TileAccess::kStaged) {
    layout.thread_channels = ceil_div(args.channels, lanes * layers);
    layout.staging_bytes =
        round_up(pixels * args.channels * size_of(args.type), kVectorBytes) + kVectorBytes;
  }
  int const shared_bytes = layout.staging_bytes * (args.transposed ? 2 : 1);
  if (shared_bytes > gpu.dynamic_shared_bytes) return std::nullopt;
  int64_t const blocks = args.images * ceil_div(args.pixels, pixels) * cluster;
  return LayerNormPlan{{blocks, {lanes, teams, layers}, shared_bytes, cluster}, layout, tile};
}

int lanes_for(LayerNorm const& args, ThreadTile tile, int most) {
  return std::min<int64_t>(ceil_power_of_two(ceil_div(args.channels, tile.channels)), most);
}

// Whether each run of the tile's pixels in x is one aligned load.
bool loads_runs(LayerNorm const& args, ThreadTile tile) {
  return !args.channels_last && args.pixels % tile.pixels == 0 &&
         reinterpret_cast<uintptr_t>(args.x) % (tile.pixels * size_of(args.type)) == 0;
}

bool fills_gpu(LayerNormPlan const& plan, Gpu const& gpu) {
  return plan.shape.blocks >= gpu.multiprocessors * 3 / 4;
}

// A cluster shares out the channels where they are too many for a block, or the pixels too few.
std::optional<LayerNormPlan> plan_narrow(LayerNorm const& args, Gpu const& gpu) {
  constexpr int kLeastBlockChannels = 256;
  std::optional<LayerNormPlan> plan;
  for (int cluster = 1; cluster <= most_cluster_blocks(gpu); cluster *= 2) {
    if (plan && (fills_gpu(*plan, gpu) || args.channels < cluster * kLeastBlockChannels)) break;
    plan = plan_held(args, gpu, kNarrowTile, kNarrowTile.lanes, kWarpSize / kNarrowTile.lanes,
                     cluster);
  }
  return plan;
}

// A large block reads longer runs of each channel, which DRAM prefers. But a multiprocessor has
// room for just one, so they must make a single full wave, or so many that the last doesn't matter.
LayerNormPlan with_longer_runs(LayerNormPlan const& plan, LayerNorm const& args, Gpu const& gpu) {
  auto const [lanes, teams, layers] = plan.shape.block;
  int const more_teams = floor_power_of_two(4 * kSmallBlockThreads / (lanes * layers));
  auto const large = plan_held(args, gpu, *plan.tile, lanes, std::max(more_teams, teams));
  if (!large || !fills_gpu(*large, gpu)) return plan;
  int64_t const waves = ceil_div(large->shape.blocks, gpu.multiprocessors);
  bool const full_tiles = args.pixels >= 4 * more_teams * plan.tile->pixels;
  return full_tiles && (waves == 1 || waves >= 6) ? *large : plan;
}

std::optional<LayerNormPlan> plan_whole_vectors(LayerNorm const& args, Gpu const& gpu) {
  if (args.channels_last) {
    if (!vector_aligned(args.x)) return std::nullopt;
    return plan_held(args, gpu, kRowTile, lanes_for(args, kRowTile, kWarpSize), 1);
  }
  if (!loads_runs(args, kWideTile)) {
    return plan_held(args, gpu, kOddTile, kOddTile.lanes, kWarpSize / kOddTile.lanes);
  }
  auto wide = plan_held(args, gpu, kWideTile, kWideTile.lanes, kWarpSize / kWideTile.lanes);
  if (!wide || !fills_gpu(*wide, gpu)) return plan_narrow(args, gpu);
  wide = with_longer_runs(*wide, args, gpu);
  // With no later blocks to overlap with, latency is what counts.
  bool const one_wave =
      wide->shape.blocks * wide->shape.block.threads() <= gpu.resident_threads() / 4;
  auto const eager =
      plan_held(args, gpu, kOneWaveTile, kOneWaveTile.lanes, wide->shape.block.teams);
  return one_wave && eager ? eager : wide;
}

// More lanes make a block hold more channels, at the price of shorter runs of pixels.
std::optional<LayerNormPlan> plan_staged(LayerNorm const& args, Gpu const& gpu) {
  ThreadTile const tile = loads_runs(args, kStagedTile) ? kStagedTile : kOddStagedTile;
  for (int most_lanes = 4; most_lanes <= kWarpSize; most_lanes *= 2) {
    int const lanes = lanes_for(args, tile, most_lanes);
    if (auto const plan = plan_held(args, gpu, tile, lanes, kWarpSize / lanes)) return plan;
  }
  return std::nullopt;
}

}  // namespace

LayerNormPlan plan_launch(LayerNorm const& args, Gpu const& gpu) {
  bool const whole_vectors =
      args.channels % vector_width(args.type) == 0 &&
      vector_aligned(args.normalized, args.transposed, args.gamma, args.beta);
  if (auto const plan = whole_vectors ? plan_whole_vectors(args, gpu) : std::nullopt) return *plan;
  if (auto const plan = plan_staged(args, gpu)) return *plan;
  constexpr BlockShape kStreamed{.lanes = 8, .teams = 4, .layers = 16};
  return {.shape = {args.images * ceil_div(args.pixels, kStreamed.teams), kStreamed},
          .layout = layout_of(args, kStreamed.teams, 1)};
}

}  // namespace trt_fuse

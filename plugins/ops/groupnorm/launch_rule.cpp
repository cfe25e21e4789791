#include "ops/groupnorm/launch_rule.h"

#include <numeric>

#include "device/launch_sizes.h"

namespace trt_fuse {
namespace {

using GroupNorm = GroupNormArguments;

struct Division {
  int parts;
  bool one_launch;
};

// The cluster that gives every multiprocessor a block, and no block more than `most_vectors`.
int64_t wanted_cluster(int64_t slabs, int64_t slab_vectors, int most_vectors, Gpu const& gpu) {
  int64_t const to_fill_gpu = floor_power_of_two(gpu.multiprocessors / slabs);
  int64_t const useful = floor_power_of_two(slab_vectors / kSmallBlockThreads);
  return std::max(std::min(to_fill_gpu, useful),
                  ceil_power_of_two(ceil_div(slab_vectors, most_vectors)));
}

// With a multiprocessor to itself, a block is quickest with many threads that each do little.
int block_threads(int64_t needed, int64_t blocks, Gpu const& gpu) {
  bool const alone = blocks <= gpu.multiprocessors;
  return clamped(needed, alone ? 2 * kSmallBlockThreads : kSmallBlockThreads, kGroupNormThreads);
}

int most_parts(GroupNorm const& args, int slab_groups) {
  int64_t const teams = args.images * round_up(args.groups, slab_groups);
  return clamped(kMaxPartialMoments / teams, 1, 256);
}

GroupNormPlan plan_of(GroupNorm const& args, Division division, BlockShape block, Batch batch,
                      SlabLayout layout) {
  int const channels = args.channels / args.groups;
  int const slabs = ceil_div(args.groups, block.teams);
  layout.parts = Divisor(division.parts);
  layout.slabs_per_image = Divisor(slabs);
  layout.channels_per_group = Divisor(channels);
  layout.inverse_group_size = 1.0 / (channels * args.pixels);
  LaunchShape const shape{.blocks = args.images * slabs * division.parts,
                          .block = block,
                          .cluster_blocks = division.one_launch ? division.parts : 1};
  return {shape, layout, batch, division.one_launch};
}

// One launch is best if its blocks fill the GPU, or have too little to do for a second to pay.
GroupNormPlan plan_channels_first(GroupNorm const& args, Gpu const& gpu) {
  auto const [small_batch, large_batch] = kChannelsFirstSizes;
  constexpr int kRounds = 4;  // of batches, which the cache can hold for the second sweep
  bool const aligned = args.pixels % vector_width(args.type) == 0 && vector_aligned(args.x, args.y);
  int const width = aligned ? vector_width(args.type) : 1;
  int const vectors = args.channels / args.groups * (args.pixels / width);
  int64_t const slabs = args.images * args.groups;
  auto const plan = [&](Division division, int threads, int batch) {
    return plan_of(args, division, {kWarpSize, 1, ceil_div(threads, kWarpSize)}, {width, batch},
                   {.vectors_per_row = Divisor(args.pixels / width),
                    .part_length = ceil_div(vectors, division.parts)});
  };

  int const held = kGroupNormThreads * large_batch;
  int const goal = slabs <= gpu.multiprocessors ? kRounds * held : held;
  int const cluster =
      clamped(wanted_cluster(slabs, vectors, goal, gpu), 1, most_cluster_blocks(gpu));
  int const part = ceil_div(vectors, cluster);
  bool const fills_gpu = slabs * cluster >= 3 * gpu.multiprocessors;
  if (!fills_gpu && part > kRounds * held && most_parts(args, 1) > cluster) {
    int const threads = 2 * kSmallBlockThreads;
    int const parts = clamped(vectors / (kRounds * threads * large_batch), 1, most_parts(args, 1));
    return plan({parts, false}, threads, large_batch);
  }
  bool const small =
      aligned && slabs * cluster <= gpu.multiprocessors && part <= kGroupNormThreads * small_batch;
  int const batch = small ? small_batch : large_batch;
  return plan({cluster, true}, block_threads(ceil_div(part, batch), slabs * cluster, gpu), batch);
}

// A column is a vector of channels that lies within one group.
struct Columns {
  int width;
  int per_group;

  explicit Columns(GroupNorm const& args) {
    int const channels = args.channels / args.groups;
    width = std::gcd(channels, kChannelsLastBatches.back().width);
    bool const aligned = vector_aligned(args.x, args.y, args.gamma, args.beta, args.addend);
    if (!aligned || channels / width > kGroupNormThreads) width = 1;
    per_group = channels / width;
  }

  // The smallest batch that `suffices`, or else the largest.
  template <class Predicate>
  Batch batch(Predicate suffices) const {
    Batch chosen{};
    for (Batch const& option : kChannelsLastBatches) {
      if (option.width != width) continue;
      chosen = option;
      if (suffices(option)) break;
    }
    return chosen;
  }

  int held_by_block() const {
    return kGroupNormThreads * batch([](Batch) { return false; }).size;
  }
};

GroupNormPlan plan_slabs(GroupNorm const& args, int slab_groups, Division division,
                         Gpu const& gpu) {
  Columns const columns(args);
  int const row = slab_groups * columns.per_group;
  int64_t const pixels = ceil_div(args.pixels, division.parts);
  auto const to_hold = [&](Batch batch) { return ceil_div(pixels, batch.size) * row; };
  Batch const batch =
      columns.batch([&](Batch option) { return to_hold(option) <= kGroupNormThreads; });

  int64_t const blocks = args.images * ceil_div(args.groups, slab_groups) * division.parts;
  int const threads = block_threads(to_hold(batch), blocks, gpu);
  BlockShape const block{kWarpSize, slab_groups, ceil_div(threads, kWarpSize * slab_groups)};
  int const rows = std::max(block.threads() / row, 1);
  return plan_of(args, division, block, batch,
                 {.vectors_per_row = Divisor(row),
                  .vectors_per_group = Divisor(columns.per_group),
                  .pixel_step = Divisor(rows * division.parts),
                  .rows_per_pass = rows});
}

GroupNormPlan plan_channels_last(GroupNorm const& args, Gpu const& gpu) {
  Columns const columns(args);
  int const channels = args.channels / args.groups;
  int const most_groups =
      clamped(floor_power_of_two(args.groups), 1, kGroupNormThreads / kWarpSize);
  auto const slabs_of = [&](int groups) { return args.images * ceil_div(args.groups, groups); };

  // If a cluster's registers can hold a slab, it need only be one 32-byte sector wide. Clusters of
  // eight fit the GPU so unevenly that two launches are quicker.
  int const narrow = clamped(ceil_power_of_two(ceil_div(16, channels)), 1, most_groups);
  int64_t const vectors = args.pixels * narrow * columns.per_group;
  int const most_cluster = std::min(most_cluster_blocks(gpu), 4);
  if (vectors <= most_cluster * columns.held_by_block()) {
    int64_t const cluster = wanted_cluster(slabs_of(narrow), vectors, columns.held_by_block(), gpu);
    return plan_slabs(args, narrow, {clamped(cluster, 1, most_cluster), true}, gpu);
  }

  // Otherwise slabs are wide, for DRAM's sake. Every block pools all its slab's partial moments, so
  // there are only as many blocks as run at once.
  int const wide =
      clamped(floor_power_of_two(kGroupNormThreads / 2 / columns.per_group), 1, most_groups);
  int64_t const useful = 4 * args.pixels * wide * columns.per_group / columns.held_by_block();
  int64_t const resident = kGroupNormBlocksPerMultiprocessor * gpu.multiprocessors / slabs_of(wide);
  int const parts = clamped(std::min(resident, useful), 1, most_parts(args, wide));
  return plan_slabs(args, wide, {parts, parts == 1}, gpu);
}

}  // namespace

GroupNormPlan plan_launch(GroupNorm const& args, Gpu const& gpu) {
  return args.channels_last ? plan_channels_last(args, gpu) : plan_channels_first(args, gpu);
}

}  // namespace trt_fuse

#include "ops/softmax/launch_rule.h"

#include "device/launch_sizes.h"

namespace trt_fuse {
namespace {

// A larger team is spread over a cluster, if the GPU has them.
constexpr int kUnclusteredThreads = 256;
// A row of more vectors than this takes the large batch.
constexpr int kSmallBatchVectors = 512;
constexpr int kShortRowTileBytes = 12 * 1024;
// The least that a warp should read of each class, where the axis is not last.
constexpr int kColumnRunBytes = 64;

uintptr_t phase_of(void const* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes;
}

// Whether both tensors can be read in pieces of `bytes`, if they are cut every `elements`.
bool divides_into(int bytes, int64_t elements, SoftmaxArguments const& args) {
  return elements * size_of(args.type) % bytes == 0 && phase_of(args.x, bytes) == 0 &&
         phase_of(args.y, bytes) == 0;
}

int cluster_for(int64_t threads, Gpu const& gpu) {
  return clamped(ceil_power_of_two(ceil_div(threads, kUnclusteredThreads)), 1,
                 most_cluster_blocks(gpu));
}

SoftmaxPlan plan_long_rows(SoftmaxArguments const& args, Gpu const& gpu) {
  auto const [small_batch, large_batch] = kSoftmaxRowBatches;
  int const width = vector_width(args.type);
  int64_t const vectors = ceil_div(args.classes, width);
  // A thread's fixed costs want a full batch, unless that leaves the GPU idle.
  int const share = clamped(floor_power_of_two(2 * args.outer * vectors / gpu.resident_threads()),
                            2, vectors > kSmallBatchVectors ? large_batch : small_batch);
  int64_t const threads = ceil_div(vectors, share);
  int const cluster = cluster_for(threads, gpu);
  int const team = clamped(ceil_div(threads, cluster), 1, kSoftmaxThreads);

  // A team reads 64 contiguous bytes, and has a thread for each element outside the row's vectors.
  int const least_lanes = divides_into(kVectorBytes, args.classes, args)
                              ? clamped(ceil_power_of_two(vectors), 1, 4)
                              : 2 * width;
  int const lanes = clamped(ceil_power_of_two(team), least_lanes, kWarpSize);
  int const layers = ceil_div(team, lanes);
  int const teams = std::max(kSmallBlockThreads / (lanes * layers), 1);
  return {.walk = SoftmaxWalk::kLongRows,
          .shape = {.blocks = ceil_div(args.outer, teams) * cluster,
                    .block = {lanes, teams, layers},
                    .cluster_blocks = cluster},
          .slots = vectors <= lanes * layers * cluster * small_batch ? small_batch : large_batch,
          .width = width};
}

SoftmaxPlan plan_short_rows(SoftmaxArguments const& args, Gpu const& gpu) {
  auto const lanes_for = [&](int slots) -> int {
    return ceil_power_of_two(ceil_div(args.classes, slots));
  };
  int const slots = std::ranges::min(kShortRowSlots, {}, [&](int candidate) {
    constexpr int kReductionCost = 6;  // in slots
    int const lanes = lanes_for(candidate);
    bool const fits = lanes <= kWarpSize && lanes * sure_slots(candidate) <= args.classes;
    return fits ? lanes * (candidate + kReductionCost) : INT32_MAX;
  });
  int const teams = kSmallBlockThreads / lanes_for(slots);

  int const pass_bytes = teams * args.classes * size_of(args.type);
  int64_t const fair_share = args.outer / teams / (8 * gpu.multiprocessors);
  int const passes = clamped(fair_share, 1, std::max(kShortRowTileBytes / pass_bytes, 1));
  return {.walk = SoftmaxWalk::kShortRows,
          .shape = {.blocks = ceil_div(args.outer, passes * teams),
                    .block = {lanes_for(slots), teams},
                    .shared_bytes = passes * pass_bytes + kVectorBytes},
          .slots = slots,
          .tile_rows = passes * teams};
}

SoftmaxPlan plan_columns(SoftmaxArguments const& args, Gpu const& gpu) {
  int const size = size_of(args.type);
  bool const few_classes =
      args.classes <= kFewClasses && divides_into(kVectorBytes, args.inner, args);
  int const wide_bytes = few_classes ? kVectorBytes : kColumnBytes;
  int const width = divides_into(wide_bytes, args.inner, args) ? wide_bytes / size : 1;
  int64_t const columns = args.outer * args.inner / width;
  bool const plenty = 4 * columns * args.classes >= gpu.resident_threads() * kColumnSlots;
  int const threads = ceil_div(args.classes, plenty ? kColumnSlots : kFewClasses);

  // A warp takes a run of neighbouring columns, and the rest of its lanes go down the classes.
  int const run = clamped(ceil_power_of_two(args.inner / width), 1,
                          std::min(kColumnRunBytes / (width * size), kWarpSize / 2));
  int const lanes = clamped(ceil_power_of_two(threads), 1, kWarpSize / run);
  int const warp_teams = kWarpSize / lanes;
  int const warps = ceil_div(threads, lanes);
  int const cluster =
      std::min(cluster_for(int64_t{warps} * kWarpSize, gpu), kMaxClusterTeams / warp_teams);
  int const layers = std::min(ceil_div(warps, cluster), kSoftmaxThreads / kWarpSize);
  int const teams = warp_teams * std::max(kSmallBlockThreads / kWarpSize / layers, 1);
  return {.walk = SoftmaxWalk::kColumns,
          .shape = {.blocks = ceil_div(columns, teams) * cluster,
                    .block = {lanes, teams, layers},
                    .cluster_blocks = cluster},
          .slots = few_classes ? kFewClasses : kColumnSlots,
          .width = width};
}

}  // namespace

SoftmaxPlan plan_launch(SoftmaxArguments const& args, Gpu const& gpu) {
  if (args.inner > 1) return plan_columns(args, gpu);
  if (divides_into(kVectorBytes, args.classes, args)) return plan_long_rows(args, gpu);
  if (args.classes <= kWarpSize * kShortRowSlots.back()) return plan_short_rows(args, gpu);
  bool const in_phase = phase_of(args.x, kVectorBytes) == phase_of(args.y, kVectorBytes);
  return in_phase ? plan_long_rows(args, gpu) : plan_columns(args, gpu);
}

}  // namespace trt_fuse

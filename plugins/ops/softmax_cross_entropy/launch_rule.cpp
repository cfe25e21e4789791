#include "ops/softmax_cross_entropy/launch_rule.h"

#include "device/launch_sizes.h"

namespace trt_fuse {
namespace {

using CrossEntropy = CrossEntropyArguments;

// For the kernels that loop over their share of the rows: a cap on the grid lengthens the loop.
int64_t loss_blocks(CrossEntropy const& args, int rows_per_block) {
  int const most_blocks = args.reduction == Reduction::kNone ? INT32_MAX : kMaxReducingBlocks;
  int64_t const tiles = ceil_div(args.rows(), rows_per_block);
  int64_t const rounds = ceil_div(tiles, most_blocks);
  return ceil_div(tiles, rounds);
}

bool class_tensors_aligned(CrossEntropy const& args) {
  return vector_aligned(args.logits, args.extra, args.soft_labels() ? args.labels : nullptr);
}

CrossEntropyPlan plan_long_rows(CrossEntropy const& args, Gpu const& gpu) {
  auto const [small_batch, large_batch] = kRowBatches;
  int64_t const vectors = ceil_div(args.classes, vector_width(args.type));
  // A thread's fixed costs want a large batch, unless that leaves the GPU idle.
  bool const plenty = args.rows() * vectors >= gpu.resident_threads() * small_batch;
  int const scarce_share = vectors > kLongRowThreads ? 2 * small_batch : small_batch;
  int const per_thread =
      plenty && !(args.dense() && vectors >= kSmallBlockThreads) ? large_batch : scarce_share;
  int64_t const threads = ceil_power_of_two(ceil_div(vectors, per_thread));

  // Many rows stream best through small blocks. A row is spread further if rows are few, or so that
  // it is still in registers when the extra output is written.
  int64_t const idle = floor_power_of_two(gpu.resident_threads() / 4 / args.rows());
  int64_t const streaming = std::max<int64_t>(idle, kSmallBlockThreads << (vectors >= 8192));
  int64_t const spread = args.extra ? threads : std::min(threads, streaming);
  int const cluster = clamped(spread / 256, 1, most_cluster_blocks(gpu));
  int const least = std::min<int>(4, ceil_power_of_two(vectors));  // 64 contiguous bytes
  int const team = clamped(spread / cluster, least, kLongRowThreads);

  int const lanes = std::min(team, kWarpSize);
  int const teams = std::max(kSmallBlockThreads / team, 1);
  return {.walk = Walk::kLongRows,
          .shape = {.blocks = ceil_div(args.rows(), teams) * cluster,
                    .block = {lanes, teams, team / lanes},
                    .cluster_blocks = cluster},
          .vectorized = class_tensors_aligned(args),
          .row_batch = args.dense() || ceil_div(vectors, team * cluster) <=
                                           (plenty ? small_batch : scarce_share)
                           ? small_batch
                           : large_batch};
}

int label_bytes_per_row(CrossEntropy const& args) {
  return size_of(args.label_type) * (args.soft_labels() ? args.classes : 1);
}

// Rows of whole vectors need no staging, and would meet in the same banks.
bool has_short_rows(CrossEntropy const& args) {
  int64_t const row_bytes = int64_t{args.classes} * size_of(args.type);
  return row_bytes < 256 && row_bytes % kVectorBytes != 0;
}

bool has_whole_pairs(CrossEntropy const& args) {
  return args.classes == 2 && !args.dense() && !args.extra && args.outer % kPairsPerThread == 0 &&
         vector_aligned(args.logits, args.labels, args.loss);
}

CrossEntropyPlan plan_short_rows(CrossEntropy const& args, Gpu const& gpu) {
  int const tile_bytes = 6 * 1024;
  int const logit_bytes = args.classes * size_of(args.type);
  int const row_bytes = logit_bytes + label_bytes_per_row(args);
  int64_t const fair_share = args.rows() / (4 * gpu.multiprocessors);
  int const rows = std::max<int>(
      kWarpSize, floor_power_of_two(std::min<int64_t>(tile_bytes / row_bytes, fair_share)));
  return {.walk = Walk::kShortRows,
          .shape = {.blocks = loss_blocks(args, rows),
                    .block = {.teams = std::min(rows, kSmallBlockThreads)},
                    .shared_bytes = rows * row_bytes},
          .row_tile = {.rows = rows, .labels_offset = rows * logit_bytes}};
}

CrossEntropyPlan plan_columns(CrossEntropy const& args, Gpu const& gpu) {
  int const width = kColumnWidth;
  bool const fills_gpu =
      args.rows() * args.classes >= gpu.resident_threads() * vector_width(args.type);
  bool const vectorized = fills_gpu && args.inner % width == 0 && class_tensors_aligned(args) &&
                          vector_aligned(args.labels, args.loss);
  int const rows_per_team = vectorized ? width : 1;
  int64_t const all_teams = args.rows() / rows_per_team;

  // Classes are shared out only to fill the GPU, and each thread keeps a full batch of them.
  int64_t const wanted =
      std::min<int64_t>(gpu.resident_threads() / 2 / all_teams, args.classes / 8);
  int const least_teams = clamped(floor_power_of_two(args.inner / rows_per_team), 1,
                                  vectorized ? 16 / size_of(args.type) : kWarpSize / 2);
  int const team = clamped(floor_power_of_two(wanted), 1, kLossBlockThreads / least_teams);
  int const teams = std::max(kSmallBlockThreads / team, least_teams);
  int const lanes = std::max(kWarpSize / teams, 1);
  return {.walk = Walk::kColumns,
          .shape = {.blocks = loss_blocks(args, teams * rows_per_team),
                    .block = {lanes, teams, team / lanes}},
          .vectorized = vectorized};
}

}  // namespace

CrossEntropyPlan plan_launch(CrossEntropy const& args, Gpu const& gpu) {
  if (args.from_probabilities && !args.dense()) {
    return {Walk::kLabelsOnly,
            {loss_blocks(args, kLossBlockThreads), {.teams = kLossBlockThreads}}};
  }
  if (args.inner > 1) return plan_columns(args, gpu);
  if (has_whole_pairs(args)) {
    return {Walk::kPairs,
            {loss_blocks(args, kLossBlockThreads * kPairsPerThread), {.teams = kLossBlockThreads}}};
  }
  return has_short_rows(args) ? plan_short_rows(args, gpu) : plan_long_rows(args, gpu);
}

LaunchShape plan_final_sum(int blocks) {
  constexpr int kTotalsPerThread = 4;
  int const warps = clamped(ceil_div(blocks, kTotalsPerThread * kWarpSize), 1, kWarpSize);
  return {.block = {.teams = warps * kWarpSize}};
}

}  // namespace trt_fuse

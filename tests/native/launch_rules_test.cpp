// Whatever the sizes and the GPU, a plan must be one that CUDA can launch and that covers its
// tensor. This holds the rules to GPUs other than the one at hand, and needs none.
#include <algorithm>
#include <bit>
#include <cmath>
#include <random>
#include <set>
#include <tuple>

#include "expect.h"
#include "launch_rules/cross_entropy.h"
#include "launch_rules/groupnorm.h"
#include "launch_rules/layernorm.h"
#include "launch_rules/matmul.h"

using namespace trt_fuse;

constexpr Gpu kGpus[] = {
    {40, 1024, 48 * 1024, false, 75},    // T4
    {108, 2048, 147 * 1024, false, 80},  // A100
    {132, 2048, 211 * 1024, true, 90},   // H100
    {170, 1536, 83 * 1024, true, 120},   // RTX 5090
};
constexpr ElementType kFloats[] = {ElementType::kFloat32, ElementType::kFloat16};

std::mt19937_64 generator(0);

bool chance(int one_in) { return generator() % one_in == 0; }

// Evenly spread over its number of digits, and often a multiple of 8.
int64_t size_up_to(int64_t most) {
  int64_t const size = std::exp2(std::uniform_real_distribution(0.0, std::log2(most))(generator));
  return size > 8 && chance(2) ? size / 8 * 8 : size;
}

void* address() { return reinterpret_cast<void*>(chance(12) ? 0x1004 : 0x1000); }

void check_shape(LaunchShape const& shape, Gpu const& gpu, int most_threads) {
  auto const [lanes, teams, layers] = shape.block;
  EXPECT(shape.blocks >= 1 && shape.blocks % shape.cluster_blocks == 0);
  EXPECT(std::has_single_bit(unsigned(lanes)) && lanes <= kWarpSize && layers >= 1 && layers <= 64);
  EXPECT(lanes * teams % kWarpSize == 0 && shape.block.threads() <= most_threads);
  EXPECT(layers == 1 || teams * layers <= kMaxTeamLayers);
  EXPECT(shape.shared_bytes >= 0 && shape.shared_bytes <= gpu.dynamic_shared_bytes);
  if (shape.cluster_blocks > 1) {
    EXPECT(gpu.runs_sm90_code && shape.cluster_blocks <= 8);
    EXPECT(teams * shape.cluster_blocks <= kMaxClusterTeams);
  }
}

void check_layer_norm(Gpu const& gpu, ElementType type) {
  TransposeLayerNormArguments const args{
      .x = address(),
      .gamma = address(),
      .normalized = address(),
      .transposed = chance(2) ? address() : nullptr,
      .images = size_up_to(64),
      .pixels = size_up_to(1 << 24),
      .channels = int(size_up_to(1 << 18)),
      .type = type,
      .parameter_type = type,
      .channels_last = type == ElementType::kFloat16 && chance(3),
  };
  context = "at C=" + std::to_string(args.channels) + " pixels=" + std::to_string(args.pixels);
  auto const [shape, layout, tile] = plan_launch(args, gpu);
  check_shape(shape, gpu, tile ? tile->max_block_threads() : kMaxBlockThreads);
  int64_t const tiles = layout.tiles_per_image.divisor;
  EXPECT(shape.blocks == args.images * tiles * shape.cluster_blocks);
  EXPECT(tiles == ceil_div(args.pixels, shape.block.teams * (tile ? tile->pixels : 1)));
  if (!tile) {
    EXPECT(args.channels > 1280);
    return;
  }
  int const held = shape.block.lanes * shape.block.layers * tile->channels;
  EXPECT(std::ranges::count(kThreadTiles, *tile) == 1 && args.pixels % tile->pixels == 0);
  EXPECT(held >= std::min(layout.block_channels, args.channels));
  EXPECT(ceil_div(args.channels, layout.block_channels) == shape.cluster_blocks);
}

void check_loss(Gpu const& gpu, ElementType type) {
  CrossEntropyArguments args{};
  args.reduction = chance(2) ? Reduction::kNone : Reduction::kMean;
  args.from_probabilities = chance(8);
  args.logits = address();
  args.extra = chance(3) ? address() : nullptr;
  args.outer = size_up_to(1 << 22);
  args.inner = chance(2) ? 1 : size_up_to(1 << 16);
  args.classes = size_up_to(1 << 20);
  args.type = type;
  args.label_type = chance(3) ? ElementType::kFloat32 : ElementType::kInt64;
  if (args.rows() > (int64_t{1} << 36) / args.classes) return;
  context = "at " + std::to_string(args.outer) + "x" + std::to_string(args.classes) + "x" +
            std::to_string(args.inner);

  CrossEntropyPlan const plan = plan_launch(args, gpu);
  bool const long_rows = plan.walk == Walk::kLongRows;
  check_shape(plan.shape, gpu, long_rows ? kLongRowThreads : kLossBlockThreads);
  int64_t const totals = plan.shape.blocks / plan.shape.cluster_blocks;
  if (long_rows) {
    EXPECT(totals == ceil_div(args.outer, plan.shape.block.teams));
    EXPECT(std::ranges::count(kRowBatches, plan.row_batch) == 1);
    EXPECT(!args.dense() || plan.row_batch == kRowBatches[0]);
  }
  if (args.reduction != Reduction::kNone) {
    EXPECT(size_t(totals) * 2 * sizeof(float) + kVectorBytes <=
           reduction_workspace_bytes(args.outer));
    check_shape(plan_final_sum(totals), gpu, kMaxBlockThreads);
  }
}

void check_add_layer_norm(Gpu const& gpu, ElementType type) {
  AddLayerNormArguments const args{.x = address(),
                                   .rows = size_up_to(1 << 24),
                                   .channels = int(size_up_to(1 << 18)),
                                   .type = type};
  context = "at C=" + std::to_string(args.channels);
  auto const [shape, held] = plan_launch(args, gpu);
  check_shape(shape, gpu, kAddLayerNormThreads);
  EXPECT(shape.blocks == ceil_div(args.rows, shape.block.teams));
  EXPECT(!held || shape.block.lanes * shape.block.layers * kAddLayerNormChannels >= args.channels);
}

void check_group_norm(Gpu const& gpu, ElementType type) {
  int const groups = size_up_to(1024);
  int const per_group = size_up_to(4096 / groups);
  GroupNormArguments const args{
      .x = address(),
      .images = size_up_to(256),
      .pixels = size_up_to((1 << 30) / per_group),
      .channels = groups * per_group,
      .groups = groups,
      .type = type,
      .channels_last = type == ElementType::kFloat16 && chance(2),
  };
  context = "at " + std::to_string(groups) + " groups of " + std::to_string(per_group) + "x" +
            std::to_string(args.pixels);
  auto const [shape, layout, batch, one_launch] = plan_launch(args, gpu);
  check_shape(shape, gpu, kGroupNormThreads);
  int const parts = layout.parts.divisor, columns = layout.vectors_per_row.divisor;
  EXPECT(int(layout.slabs_per_image.divisor) == ceil_div(groups, shape.block.teams));
  EXPECT(one_launch ? parts == shape.cluster_blocks
                    : shape.blocks * shape.block.teams <= kMaxPartialMoments);
  EXPECT(shape.block.lanes == kWarpSize);
  EXPECT(shape.block.teams * shape.block.layers * shape.cluster_blocks <= kMaxClusterLayers);
  if (!args.channels_last) {
    EXPECT(int64_t{parts} * layout.part_length >= per_group * columns);
    EXPECT(shape.block.teams == 1 && columns * batch.width == args.pixels);
    EXPECT(batch.width > 1 || batch.size == kChannelsFirstSizes.back());
    return;
  }
  EXPECT(std::ranges::count(kChannelsLastBatches, batch) == 1);
  EXPECT(columns * batch.width == shape.block.teams * per_group && per_group % batch.width == 0);
  EXPECT(int(layout.pixel_step.divisor) == parts * layout.rows_per_pass);
  EXPECT(layout.pixel_step.divisor * int64_t{round_up(args.channels, 8)} <= INT32_MAX);
  // Only the kernel for single elements takes more columns than it has threads.
  bool const loops = batch.width == 1 && shape.block.teams == 1 && layout.rows_per_pass == 1;
  EXPECT(layout.rows_per_pass >= 1);
  EXPECT(loops || layout.rows_per_pass * columns <= shape.block.threads());
}

void check_product(Gpu const& gpu, ElementType type) {
  Product const product{.a = address(),
                        .b = address(),
                        .batches = size_up_to(3),
                        .rows = int(size_up_to(6000)),
                        .columns = int(size_up_to(2000)),
                        .depth = int(size_up_to(4096)),
                        .type = type,
                        .b_transposed = chance(2)};
  context = "at " + std::to_string(product.rows) + "x" + std::to_string(product.columns);
  auto const [hopper, aligned, shape, order] = plan_launch(product, gpu, true);
  EXPECT(shape.block.threads() == (hopper ? kHopperThreads : kPortableThreads));
  EXPECT(shape.blocks >= 1 && shape.blocks % shape.cluster_blocks == 0);
  EXPECT(!hopper || (gpu.arch == 90 && aligned && shape.blocks <= gpu.multiprocessors));
  EXPECT(hopper || shape.blocks == order.count);
  EXPECT(order.tile_rows == kTileRows * shape.cluster_blocks);

  std::set<std::tuple<int, int, int>> places;
  for (int tile = 0; tile < order.count; ++tile) {
    auto const [batch, row, column] = order.place(tile);
    EXPECT(batch < product.batches && row < product.rows && column < product.columns);
    places.emplace(batch, row, column);
  }
  EXPECT(std::ssize(places) == product.batches * ceil_div(product.rows, order.tile_rows) *
                                   ceil_div(product.columns, order.tile_columns));
}

void check_divisor() {
  uint32_t const divisor = size_up_to(INT32_MAX);
  context = "for " + std::to_string(divisor);
  for (uint32_t const value :
       {0u, divisor - 1, divisor, uint32_t(generator() >> 33), 0x7FFFFFFFu}) {
    auto const [quotient, remainder] = Divisor(divisor).divide(value);
    EXPECT(uint32_t(quotient) == value / divisor && uint32_t(remainder) == value % divisor);
  }
}

int main() {
  for (int round = 0; round < 50000; ++round) {
    check_divisor();
    for (Gpu const& gpu : kGpus) {
      for (ElementType const type : kFloats) {
        check_layer_norm(gpu, type);
        check_loss(gpu, type);
        check_add_layer_norm(gpu, type);
        check_group_norm(gpu, type);
        check_product(gpu, type);
      }
    }
  }
  return failures > 0;
}

// Whatever the sizes and the GPU, a plan must be one that CUDA can launch and that covers its
// tensor. This holds the rules to GPUs other than the one at hand, and needs none.
#include <algorithm>
#include <bit>
#include <cmath>
#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "expect.h"
#include "gemm/launch_rule.h"
#include "ops/attention_8bit/launch_rule.h"
#include "ops/groupnorm/launch_rule.h"
#include "ops/qk_rope/launch_rule.h"
#include "ops/softmax/launch_rule.h"
#include "ops/softmax_cross_entropy/launch_rule.h"
#include "ops/transpose/launch_rule.h"
#include "ops/transpose_layernorm/launch_rule.h"
#include "rows/launch_rule.h"
#include "rows/row_layout.h"

using namespace trt_fuse;

constexpr Gpu kGpus[] = {
    {40, 1024, 48 * 1024, false, 75, 75},    // T4
    {108, 2048, 147 * 1024, false, 80, 80},  // A100
    {132, 2048, 211 * 1024, true, 90, 90},   // H100
    {170, 1536, 83 * 1024, true, 120, 120},  // RTX 5090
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

void check_rows(Gpu const& gpu, ElementType type) {
  int64_t const rows = size_up_to(1 << 24);
  int const channels = size_up_to(1 << 18), values = chance(2) ? 16 : 24;
  context = "at C=" + std::to_string(channels);
  auto const [shape, in_registers] = plan_rows(rows, channels, values, type, !chance(12));
  check_shape(shape, gpu, kRowThreads);
  EXPECT(shape.blocks == ceil_div(rows, shape.block.teams));
  EXPECT(!in_registers || shape.block.lanes * shape.block.layers * values >= channels);
}

// Each operand's row must be the one that NumPy's broadcasting gives.
void check_row_layout() {
  constexpr int kChannels = 3, kOperands = 3;
  std::vector<int64_t> result(generator() % 8, 0), operands[kOperands];
  for (int64_t& extent : result) extent = 1 + generator() % 3;
  result.push_back(kChannels);
  for (auto& shape : operands) {
    shape.assign(result.begin() + generator() % result.size(), result.end());
    for (size_t axis = 0; axis + 1 < shape.size(); ++axis)
      shape[axis] = chance(3) ? 1 : shape[axis];
  }
  context = "at rank " + std::to_string(result.size());
  RowLayout const layout(result, {operands[0], operands[1], operands[2], {}});
  for (int64_t row = 0; row < layout.rows; ++row) {
    int64_t offsets[kOperands + 1];
    layout.locate(row, offsets);
    EXPECT(offsets[kOperands] == 0);
    for (int i = 0; i < kOperands; ++i) {
      int64_t expected = 0, stride = kChannels, rest = row;
      for (size_t from_end = 1; from_end < operands[i].size(); ++from_end) {
        int64_t const extent = operands[i].rbegin()[from_end];
        expected += rest % result.rbegin()[from_end] % extent * stride;
        rest /= result.rbegin()[from_end];
        stride *= extent;
      }
      EXPECT(offsets[i] == expected);
    }
  }
}

void check_qk_rope(Gpu const& gpu, ElementType type) {
  QkRopeArguments args{.batch = int(size_up_to(8)),
                       .tokens = int(size_up_to(1 << 16)),
                       .head_size = int(size_up_to(1024)),
                       .type = type};
  args.sides[0].heads = size_up_to(512);
  args.sides[1].heads = chance(4) ? 0 : size_up_to(512);
  context = "at D=" + std::to_string(args.head_size) + " H=" + std::to_string(args.sides[0].heads);
  auto const [shape, query_layers, in_registers] = plan_launch(args);
  auto const [lanes, teams, layers] = shape.block;
  EXPECT(shape.blocks == ceil_div(args.batch * args.tokens, teams));
  EXPECT(std::has_single_bit(unsigned(lanes)) && lanes <= kWarpSize && layers <= 64);
  EXPECT(shape.block.threads() % kWarpSize == 0 && shape.block.threads() <= kQkRopeThreads);
  EXPECT(teams * layers <= kMaxTeamLayers && shape.shared_bytes <= gpu.dynamic_shared_bytes);
  if (!in_registers) return;
  EXPECT(lanes * vector_width(type) >= args.head_size);
  EXPECT(query_layers * kHeadsPerThread >= args.sides[0].heads);
  EXPECT((layers - query_layers) * kHeadsPerThread >= args.sides[1].heads);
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
                        .b_transposed = chance(2),
                        .gated = chance(3)};
  context = "at " + std::to_string(product.rows) + "x" + std::to_string(product.columns);
  auto const widths = product.gated ? std::span<int const>(kGatedTileWidths) : kHopperTileWidths;
  auto const [hopper, aligned, shape, order, tiling] = plan_launch(product, gpu, widths, true);
  EXPECT(shape.block.threads() == (hopper ? kHopperThreads : kPortableThreads));
  EXPECT(shape.blocks >= 1 && shape.blocks % shape.cluster_blocks == 0);
  EXPECT(!hopper || (gpu.arch == 90 && aligned && shape.blocks <= gpu.multiprocessors));
  EXPECT(hopper || shape.blocks == order.count);
  EXPECT(order.tile_rows == tiling.rows * tiling.stacked_blocks);
  EXPECT(ceil_div(product.rows, tiling.rows) % tiling.stacked_blocks == 0);
  EXPECT(order.tile_columns * (product.gated ? 2 : 1) == tiling.columns);
  EXPECT(!hopper || std::ranges::count(widths, tiling.columns) == 1);
  if (tiling.depth_parts > 1) {
    EXPECT(tiling.stacked_blocks == 1 && shape.blocks == order.count * tiling.depth_parts);
    EXPECT(ceil_div(product.depth, hopper::kSliceDepth) >= tiling.depth_parts);
  }

  std::set<std::tuple<int, int, int>> places;
  for (int tile = 0; tile < order.count; ++tile) {
    auto const [batch, row, column] = order.place(tile);
    EXPECT(batch < product.batches && row < product.rows && column < product.columns);
    places.emplace(batch, row, column);
  }
  EXPECT(std::ssize(places) == product.batches * ceil_div(product.rows, order.tile_rows) *
                                   ceil_div(product.columns, order.tile_columns));
}

void check_key_split(Gpu const& gpu) {
  using namespace attention;
  Tiles const tiles{.layout = {kPaddedSizes[generator() % kPaddedSizes.size()], 2},
                    .batch = int(size_up_to(8)),
                    .query_heads = int(size_up_to(64)),
                    .query_tiles = int(size_up_to(512)) * kClusterBlocks,
                    .key_tiles = int(size_up_to(1024))};
  context = "at " + std::to_string(tiles.all_query_tiles()) + "x" + std::to_string(tiles.key_tiles);
  KeySplit const split = plan_key_split(tiles, gpu);
  int const split_tiles = split.partials ? split.split_tiles.divisor : 0;
  EXPECT(split.whole_tiles + split_tiles == tiles.all_query_tiles() && split_tiles % 2 == 0);
  EXPECT(!split.partials ||
         split.partials == split_tiles * ceil_div(tiles.key_tiles, split.part_length));

  // The workspace is sized for the largest shapes, and serves all smaller ones.
  Tiles largest = tiles;
  largest.batch *= size_up_to(3);
  largest.key_tiles += size_up_to(100) - 1;
  EXPECT(split.partials <= most_partials(largest));
}

void check_softmax(Gpu const& gpu, ElementType type) {
  SoftmaxArguments const args{.x = address(),
                              .y = address(),
                              .outer = size_up_to(1 << 20),
                              .inner = chance(2) ? 1 : size_up_to(1 << 16),
                              .classes = int(size_up_to(1 << 20)),
                              .type = type};
  context = "at " + std::to_string(args.outer) + "x" + std::to_string(args.classes) + "x" +
            std::to_string(args.inner);
  auto const [walk, shape, slots, width, tile_rows] = plan_launch(args, gpu);
  check_shape(shape, gpu, walk == SoftmaxWalk::kShortRows ? kSmallBlockThreads : kSoftmaxThreads);
  auto const [lanes, teams, layers] = shape.block;
  int const team = lanes * layers * shape.cluster_blocks;
  int64_t const clusters = shape.blocks / shape.cluster_blocks;
  EXPECT(std::has_single_bit(unsigned(shape.cluster_blocks)));

  if (walk == SoftmaxWalk::kShortRows) {
    EXPECT(args.inner == 1 && team == lanes && lanes * slots >= args.classes);
    EXPECT(lanes * sure_slots(slots) <= args.classes);
    EXPECT(tile_rows % teams == 0 && clusters == ceil_div(args.outer, tile_rows));
    EXPECT(shape.shared_bytes >= tile_rows * args.classes * size_of(type) + kVectorBytes);
  } else if (walk == SoftmaxWalk::kLongRows) {
    bool const has_loose = !vector_aligned(args.x) || args.classes % width != 0;
    EXPECT(args.inner == 1 && args.x == args.y && clusters == ceil_div(args.outer, teams));
    EXPECT(!has_loose || team >= 2 * (width - 1));
    EXPECT(shape.cluster_blocks == 1 || teams * layers * shape.cluster_blocks <= kMaxClusterLayers);
    // A row is read once, unless it outgrows the largest team.
    EXPECT(team * slots * width >= args.classes ||
           team == kSoftmaxThreads * most_cluster_blocks(gpu));
  } else {
    EXPECT(args.inner % width == 0 && clusters == ceil_div(args.outer * args.inner / width, teams));
    EXPECT(slots == kColumnSlots ||
           (team == 1 && args.classes <= slots && width == vector_width(type)));
    EXPECT(width == 1 || vector_aligned(args.x, args.y));
  }
}

using Offsets = std::pair<int64_t, int64_t>;  // in x and in y, in bytes

// Where the plan takes some element from, and where it puts it.
Offsets any_move(TransposePlan const& plan) {
  auto const below = [](int64_t count) -> int { return generator() % count; };
  int64_t const size = plan.element_bytes;
  if (plan.walk == TransposeWalk::kGather) {
    int const index = below(plan.sources.count);
    return {plan.sources.offset(index) * size, index * size};
  }
  TransposeTiles const& tiles = plan.tiles;
  auto const tile = tiles.tile(below(plan.shape.blocks));
  int const row = std::min(tile.row + below(tiles.tile_rows), tiles.rows() - 1);
  int const column =
      tile.column + below(std::min(tiles.tile_columns, tiles.columns() - tile.column));
  return {(tile.x_matrix + tiles.x_rows.offset(row) + column) * size,
          (tile.y_matrix + tiles.y_columns.offset(column) + row) * size};
}

void check_transpose() {
  TransposeArguments whole{address(), address(), chance(2) ? 2 : 4, int(size_up_to(9))};
  context = "at";
  int64_t elements = 1;
  for (auto& axis : std::span(whole.axes).first(whole.rank)) {
    axis = {size_up_to(int64_t{1} << 36 / whole.rank), elements};
    elements *= axis.extent;
    context += " " + std::to_string(axis.extent);
  }
  std::shuffle(whole.axes.begin(), whole.axes.begin() + whole.rank, generator);
  TransposeArguments part = whole;
  while (part.elements() > kMaxTransposeElements) {
    auto const halves = halves_of(part);
    EXPECT(halves[0].elements() + halves[1].elements() == part.elements());
    part = halves[chance(2)];
  }

  TransposePlan const plan = plan_launch(part);
  TransposeTiles const& tiles = plan.tiles;
  int64_t const moved = plan.walk == TransposeWalk::kGather
                            ? plan.sources.count
                            : tiles.rows() * tiles.columns() * tiles.x_matrices.count;
  EXPECT(moved * plan.element_bytes == part.elements() * part.element_bytes);
  EXPECT(plan.shape.block.threads() <= kMaxBlockThreads);
  for (Gpu const& gpu : kGpus) EXPECT(plan.shape.shared_bytes <= gpu.dynamic_shared_bytes);
  EXPECT(plan.walk != TransposeWalk::kVectorTiles || vector_aligned(part.x, part.y));

  auto const distance = [](void const* from, void const* to) {
    return static_cast<char const*>(to) - static_cast<char const*>(from);
  };
  auto const [from, to] = any_move(plan);
  int64_t index = (distance(whole.y, part.y) + to) / whole.element_bytes, source = 0;
  for (auto const& axis : std::span(whole.axes).first(whole.rank)) {
    source += index % axis.extent * axis.stride;
    index /= axis.extent;
  }
  EXPECT(index == 0 && distance(whole.x, part.x) + from == source * whole.element_bytes);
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
    check_transpose();
    for (Gpu const& gpu : kGpus) {
      check_key_split(gpu);
      for (ElementType const type : kFloats) {
        check_layer_norm(gpu, type);
        check_loss(gpu, type);
        check_rows(gpu, type);
        check_qk_rope(gpu, type);
        check_group_norm(gpu, type);
        check_product(gpu, type);
        check_softmax(gpu, type);
      }
    }
  }
  for (int trial = 0; trial < 2000; ++trial) check_row_layout();
  return failures > 0;
}

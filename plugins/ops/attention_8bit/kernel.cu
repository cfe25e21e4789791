#include "ops/attention_8bit/kernel.h"

#include "device/launch.cuh"
#include "device/launch_sizes.h"
#include "ops/attention_8bit/portable.cuh"
#include "ops/attention_8bit/quantize.cuh"
#include "ops/qk_rope/launch_rule.h"

namespace trt_fuse {
namespace {

using namespace attention;

constexpr int kCacheLineBytes = 128;

// Shares out the workspace. With a null one, it only measures.
struct Workspace {
  Tiles tiles;
  Array<float*, 2> inverse_rmss{};
  size_t bytes = kCacheLineBytes;

  Workspace(AttentionArguments const& args, bool fp8, void* memory)
      : start_(round_up(reinterpret_cast<uintptr_t>(memory), kCacheLineBytes) - bytes) {
    auto const &queries = args.inputs[kQueries], &keys = args.inputs[kKeys];
    tiles = {
        .layout = {*std::ranges::lower_bound(kPaddedSizes, queries.head_size), fp8 ? 1 : 2},
        .batch = queries.batch,
        .query_heads = queries.sides[0].heads,
        .key_heads = keys.sides[0].heads,
        .query_tiles = round_up(ceil_div(queries.tokens, kTileTokens), kClusterBlocks),
        .key_tiles = std::max(ceil_div(keys.tokens, kTileTokens), 1),
    };
    tiles.queries = take<uint4>(tiles.all_query_tiles() * tiles.layout.query_tile());
    tiles.keys = take<uint4>(tiles.all_key_tiles() * tiles.layout.key_tile());
    if (!fp8) tiles.partials = take<uint4>(most_partials(tiles) * tiles.layout.partial_output());
    if (queries.norm != HeadNorm::kAllHeads) return;
    for (Role const role : {kQueries, kKeys}) {
      inverse_rmss.items[role] = take<float>(int64_t{queries.batch} * args.inputs[role].tokens);
    }
  }

 private:
  template <class T>
  T* take(int64_t count) {
    return reinterpret_cast<T*>(start_ + std::exchange(bytes, bytes + count * sizeof(T)));
  }

  uintptr_t start_;
};

template <class T, int N>
void launch_quantize(AttentionArguments const& args, Workspace const& workspace,
                     cudaStream_t stream) {
  Tiles const& tiles = workspace.tiles;
  for (Role const role : {kQueries, kKeys}) {
    constexpr int kTeams = kSmallBlockThreads / kWarpSize;
    int64_t const blocks = ceil_div(int64_t{tiles.batch} * args.inputs[role].tokens, kTeams);
    if (float* const inverse_rmss = workspace.inverse_rmss.items[role]; inverse_rmss && blocks) {
      launch(measure_tokens<T, N>, {blocks, {kWarpSize, kTeams}}, stream, args.inputs[role],
             inverse_rmss);
    }
  }
  int const lanes = ceil_power_of_two(tiles.layout.size / 8);
  LaunchShape const shape{
      .blocks = tiles.all_query_tiles() + 2 * tiles.all_key_tiles(),
      .block = {lanes, kSlabThreads / lanes},
      .shared_bytes = int(kSlabRows * Slab<T, N>::pitch(tiles.layout.size) * sizeof(T)),
  };
  launch(quantize<T, N>, shape, stream, args, tiles, workspace.inverse_rmss);
}

}  // namespace

size_t attention_workspace_bytes(AttentionArguments const& args) {
  return Workspace(args, false, nullptr).bytes;
}

void attention_8bit(AttentionArguments const& args, void* memory, cudaStream_t stream) {
  QkRopeArguments const& queries = args.inputs[kQueries];
  if (!queries.batch || !queries.tokens || !queries.sides[0].heads || !queries.head_size) return;
  Gpu const& gpu = current_gpu();
  bool const fp8 = kHasHopperKernels && gpu.arch == 90 && gpu.runs_sm90_code &&
                   args.precision == ValuePrecision::kAuto;
  Workspace const workspace(args, fp8, memory);
  Tiles const& tiles = workspace.tiles;

  bool const aligned = std::ranges::all_of(
      args.inputs, [](QkRopeArguments const& input) { return has_whole_vectors(input, 8); });
  with_float_type(queries.type, [&]<class T>(T) {
    aligned ? launch_quantize<T, 8>(args, workspace, stream)
            : launch_quantize<T, 1>(args, workspace, stream);
  });

  Output const output{args.output, queries.tokens, queries.head_size, queries.type,
                      vector_aligned(args.output) && queries.head_size % 8 == 0};
  if constexpr (kHasHopperKernels) {
    if (fp8) return attend_on_hopper(tiles, output, stream);
  }
  with_one_of<kPaddedSizes>(tiles.layout.size, [&]<int kSize>() {
    // A multiprocessor needs eight warps to stay busy. Where two blocks don't fit in its shared
    // memory, as on GeForce cards, one block takes two query tiles.
    if constexpr (kSize > 64) {
      if (2 * portable::shared_bytes<kSize>(1) > gpu.dynamic_shared_bytes) {
        return portable::launch_attend<kSize, 2>(tiles, output, stream);
      }
    }
    portable::launch_attend<kSize, 1>(tiles, output, stream);
  });
}

}  // namespace trt_fuse

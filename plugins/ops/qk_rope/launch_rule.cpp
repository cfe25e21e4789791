#include "ops/qk_rope/launch_rule.h"

#include "device/launch_sizes.h"

namespace trt_fuse {

bool has_whole_vectors(QkRopeArguments const& args, int width) {
  auto const aligned = [&](HeadTensor const& tensor) {
    return vector_aligned(tensor.data) &&
           (tensor.batch_stride | tensor.token_stride | tensor.head_stride) % width == 0;
  };
  auto const side_aligned = [&](QkSide const& side) {
    return aligned(side.inputs[0]) && aligned(side.inputs[1]) && aligned(side.output) &&
           vector_aligned(side.weights[0], side.weights[1]);
  };
  int const rotated = args.rotation == Rotation::kHalves ? args.rotary_size / 2 : args.rotary_size;
  return args.head_size % width == 0 && rotated % width == 0 &&
         vector_aligned(args.cos, args.sin) && std::ranges::all_of(args.sides, side_aligned);
}

QkRopePlan plan_launch(QkRopeArguments const& args) {
  int64_t const tokens = int64_t{args.batch} * args.tokens;
  int64_t const lanes = ceil_power_of_two(ceil_div(args.head_size, vector_width(args.type)));
  int const query_layers = ceil_div(args.sides[0].heads, kHeadsPerThread);
  int const needed = query_layers + ceil_div(args.sides[1].heads, kHeadsPerThread);
  if (has_whole_vectors(args, vector_width(args.type)) && lanes <= kWarpSize) {
    int const teams = floor_power_of_two(kSmallBlockThreads / (lanes * needed));
    int const layers = round_up(needed, ceil_div(kWarpSize, lanes * teams));  // whole warps
    BlockShape const block{int(lanes), teams, layers};
    if (layers <= kMaxLayers && block.threads() <= kQkRopeThreads) {
      return {{ceil_div(tokens, teams), block}, query_layers, true};
    }
  }
  constexpr int kWarpsPerSide = 4;
  return {{tokens, {kWarpSize, 1, 2 * kWarpsPerSide}}, kWarpsPerSide, false};
}

}  // namespace trt_fuse

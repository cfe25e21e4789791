#include "ops/add_layernorm/launch_rule.h"

#include "device/launch_sizes.h"

namespace trt_fuse {

AddLayerNormPlan plan_launch(AddLayerNormArguments const& args, Gpu const&) {
  int const threads = ceil_div(args.channels, kAddLayerNormChannels);
  int const lanes = std::min<int64_t>(ceil_power_of_two(threads), kWarpSize);
  int const layers = std::min(ceil_div(threads, lanes), kAddLayerNormThreads / kWarpSize);
  int const teams = floor_power_of_two(kSmallBlockThreads / (lanes * layers));
  bool const whole_vectors = args.channels % vector_width(args.type) == 0 &&
                             vector_aligned(args.x, args.residual, args.bias, args.gamma, args.beta,
                                            args.normalized, args.sum);
  return {.shape = {ceil_div(args.rows, teams), {lanes, teams, layers}},
          .held = whole_vectors && threads <= kAddLayerNormThreads};
}

}  // namespace trt_fuse

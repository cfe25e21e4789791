#include "gemm/hopper.cuh"

#include "ops/linear_cross_entropy/summarize.cuh"

namespace trt_fuse {

void summarize_on_hopper(LinearCrossEntropyArguments const& args, LogitSummaries summaries,
                         ProductPlan const& plan, cudaStream_t stream) {
  hopper::with_16_bit_type(args.product.type, [&]<class T>(T) {
    hopper::launch_product<T, true, kHopperTileWidths.back()>(
        args.product, plan, Summarize<T>{args, summaries}, stream);
  });
}

}  // namespace trt_fuse

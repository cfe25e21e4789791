#include "ops/linear_glu/kernel.h"

#include "gemm/portable.cuh"
#include "ops/linear_glu/epilogue.cuh"

namespace trt_fuse {

void linear_glu(LinearGluArguments const& args, cudaStream_t stream) {
  Product const& product = args.product;
  if (product.rows == 0 || product.columns == 0) return;
  ProductPlan const plan = plan_launch(product, current_gpu(), kGatedTileWidths);
  if constexpr (kHasHopperKernels) {
    if (plan.hopper) return linear_glu_on_hopper(args, plan, stream);
  }
  with_float_type(product.type, [&]<class T>(T) {
    GluEpilogue<T, kPortableTileColumns, DirectStore<T>> const epilogue{
        {as<T>(args.y), product.rows, product.columns}, args};
    product.b_transposed ? portable::launch_product<T, true>(product, plan, epilogue, stream)
                         : portable::launch_product<T, false>(product, plan, epilogue, stream);
  });
}

}  // namespace trt_fuse

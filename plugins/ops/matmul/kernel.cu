#include "ops/matmul/kernel.h"

#include "gemm/portable.cuh"

namespace trt_fuse {

void matmul(Product const& product, void* y, cudaStream_t stream) {
  if (product.batches == 0 || product.rows == 0 || product.columns == 0) return;
  ProductPlan const plan = plan_launch(product, current_gpu(), kHopperTileWidths);
  if constexpr (kHasHopperKernels) {
    if (plan.hopper) return matmul_on_hopper(product, y, plan, stream);
  }
  with_float_type(product.type, [&]<class T>(T) {
    DirectStore<T> const store{static_cast<T*>(y), product.rows, product.columns};
    product.b_transposed ? portable::launch_product<T, true>(product, plan, store, stream)
                         : portable::launch_product<T, false>(product, plan, store, stream);
  });
}

}  // namespace trt_fuse

#include "gemm/box_store.cuh"
#include "ops/matmul/kernel.h"

namespace trt_fuse {

void matmul_on_hopper(Product const& product, void* y, ProductPlan const& plan,
                      cudaStream_t stream) {
  hopper::with_16_bit_type(product.type, [&]<class T>(T) {
    with_one_of<kHopperTileWidths>(plan.tiling.columns, [&]<int kColumns>() {
      hopper::BoxStore<T, kColumns> const store(product, y);
      product.b_transposed
          ? hopper::launch_product<T, true, kColumns>(product, plan, store, stream)
          : hopper::launch_product<T, false, kColumns>(product, plan, store, stream);
    });
  });
}

}  // namespace trt_fuse

#include "gemm/box_store.cuh"
#include "ops/linear_glu/epilogue.cuh"

namespace trt_fuse {

void linear_glu_on_hopper(LinearGluArguments const& args, ProductPlan const& plan,
                          cudaStream_t stream) {
  Product const& product = args.product;
  hopper::with_16_bit_type(product.type, [&]<class T>(T) {
    with_one_of<kGatedTileWidths>(plan.tiling.columns, [&]<int kColumns>() {
      using Store = hopper::BoxStore<T, kColumns / 2>;
      GluEpilogue<T, kColumns, Store> const epilogue{Store(product, args.y), args};
      product.b_transposed
          ? hopper::launch_product<T, true, kColumns>(product, plan, epilogue, stream)
          : hopper::launch_product<T, false, kColumns>(product, plan, epilogue, stream);
    });
  });
}

}  // namespace trt_fuse

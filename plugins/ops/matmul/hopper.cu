#include "gemm/hopper.cuh"
#include "ops/matmul/kernel.h"

namespace trt_fuse {
namespace {

// Each warp hands its rows to TMA a box at a time, through two buffers of its own, so that it needs
// no barrier and goes on to the next tile while they are written.
template <class T>
struct BoxStore {
  CUtensorMap map;
  DirectStore<T> direct;
  bool aligned;  // else TMA can't address the rows

  __device__ bool before(TilePlace place) const { return direct.before(place); }

  template <int kColumns>
  __device__ void finish(Fragment<kColumns>& fragment, TilePlace place, bool in_pairs) const {
    if (!aligned) return direct.finish(fragment, place, in_pairs);
    constexpr int kBoxPairs = kBoxColumns / 8;
    constexpr int kBoxes = kColumns / kBoxColumns;
    auto& buffers = hopper::Shared<kColumns>::get().staging[threadIdx.y / kWarpSize];
    int const row = lane() % kFragmentRows;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      auto* const vectors = reinterpret_cast<cute::uint128_t*>(buffers[box % 2]);
      cute::tma_store_wait<kBoxes % 2 ? 0 : 1>();  // for the last store from this buffer
      __syncwarp();
#pragma unroll
      for (int pair = 0; pair < kBoxPairs; pair += 2) {
        auto const word = [&](int half, int next) {
          return bit_cast<uint32_t>(
              fragment.template rounded<T>(half, box * kBoxPairs + pair + next));
        };
        int const swizzled = (pair + lane() / kFragmentRows) ^ (row % 8);
        cute::SM90_U32x4_STSM_N::copy(word(0, 0), word(1, 0), word(0, 1), word(1, 1),
                                      vectors[row * kBoxPairs + swizzled]);
      }
      cute::tma_store_fence();
      __syncwarp();
      if (lane() == 0) {
        cute::SM90_TMA_STORE_3D::copy(&map, vectors, place.column + box * kBoxColumns, place.row,
                                      place.batch);
        cute::tma_store_arrive();
      }
    }
  }
};

}  // namespace

void matmul_on_hopper(Product const& product, void* y, ProductPlan const& plan,
                      cudaStream_t stream) {
  hopper::with_16_bit_type(product.type, [&]<class T>(T) {
    BoxStore<T> store{.map = {},
                      .direct = {static_cast<T*>(y), product.rows, product.columns},
                      .aligned = vector_aligned(y) && product.columns % kVectorWidth<T> == 0};
    if (store.aligned)
      store.map = tensor_map(y, product.batches, product.rows, product.columns, kFragmentRows);
    with_one_of<kHopperTileWidths>(plan.order.tile_columns, [&]<int kColumns>() {
      product.b_transposed
          ? hopper::launch_product<T, true, kColumns>(product, plan, store, stream)
          : hopper::launch_product<T, false, kColumns>(product, plan, store, stream);
    });
  });
}

}  // namespace trt_fuse

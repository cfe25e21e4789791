// The last step of an epilogue on Hopper. Each warp hands its rows to TMA a box at a time, through
// two buffers of its own, so that it needs no barrier and goes on to the next tile while they are
// written.
#pragma once

#include "gemm/hopper.cuh"

namespace trt_fuse::hopper {

template <class T, int kColumns>
class BoxStore {
  static constexpr int kBoxWidth = box_width(kColumns);
  static constexpr int kBoxes = kColumns / kBoxWidth;
  static constexpr int kBoxVectors = kBoxWidth / kVectorWidth<T>;  // in a row

 public:
  static constexpr bool kGated = false;

  BoxStore(Product const& product, void* y)
      : direct_{as<T>(y), product.rows, product.columns},
        aligned_(vector_aligned(y) && product.columns % kVectorWidth<T> == 0) {
    Matrix const result{y, product.rows, product.columns, product.columns};
    if (aligned_) map_ = tensor_map(result, product.batches, kFragmentRows, kBoxWidth);
  }

  __device__ bool before(TilePlace place) const { return direct_.before(place); }

  __device__ void finish(Fragment<kColumns>& fragment, TilePlace place, bool in_pairs) const {
    if (!aligned_) return direct_.finish(fragment, place, in_pairs);
    auto& buffers = Staging::get().buffers[threadIdx.y / kWarpSize];
    int const row = lane() % kFragmentRows;
    int const swizzle = row * kBoxVectors / 8 % kBoxVectors;  // changes every 128 bytes
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      auto* const vectors = reinterpret_cast<cute::uint128_t*>(buffers[box % 2]);
      // For the last store from this buffer. After an odd number of boxes, that is the very last.
      box == 0 && kBoxes % 2 ? cute::tma_store_wait<0>() : cute::tma_store_wait<1>();
      __syncwarp();
#pragma unroll
      for (int pair = 0; pair < kBoxVectors; pair += 2) {
        auto const word = [&](int half, int next) {
          return bit_cast<uint32_t>(
              fragment.template rounded<T>(half, box * kBoxVectors + pair + next));
        };
        int const vector = (pair + lane() / kFragmentRows) ^ swizzle;
        cute::SM90_U32x4_STSM_N::copy(word(0, 0), word(1, 0), word(0, 1), word(1, 1),
                                      vectors[row * kBoxVectors + vector]);
      }
      cute::tma_store_fence();
      __syncwarp();
      if (cute::elect_one_sync()) {
        cute::SM90_TMA_STORE_3D::copy(&map_, vectors, place.column + box * kBoxWidth, place.row,
                                      place.batch);
        cute::tma_store_arrive();
      }
    }
  }

 private:
  CUtensorMap map_{};
  DirectStore<T> direct_;
  bool aligned_;  // else TMA can't address the rows
};

}  // namespace trt_fuse::hopper

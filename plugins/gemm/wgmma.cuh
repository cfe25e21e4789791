// Hopper's warpgroup matrix instruction, on tiles that TMA has laid out with its swizzle.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // for tiles of 80 and 160 columns
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "device/arch.cuh"
#include "gemm/fragment.cuh"
#include "gemm/tensor_map.h"

#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#error "This needs sm_90a."
#endif

namespace trt_fuse::hopper {

constexpr int kSwizzleBytes = 1024;  // the pattern's period of 8 rows, to which a box is aligned
static_assert(kSliceDepth == kBoxColumns);

// Tells wgmma where an operand lies, in boxes that are kWidth wide. Only one whose rows run along
// the tile's columns has a use for the distance between boxes.
template <int kWidth>
__device__ uint64_t matrix_descriptor(void const* tile) {
  constexpr uint64_t kSwizzle = kWidth == 64 ? 1 : kWidth == 32 ? 2 : 3;
  constexpr uint64_t kRowVectors = kWidth / 8;
  return kSwizzle << 62 | 8 * kRowVectors << 32 | kSliceDepth * kRowVectors << 16 |
         (shared_address(tile) & 0x3FFFF) / kVectorBytes;
}

// Keeps the compiler from moving its own uses of the sums across wgmma's asynchronous ones.
template <int kColumns>
__device__ void fence_registers(Fragment<kColumns>& sums) {
#pragma unroll
  for (float& sum : sums.values) cute::warpgroup_fence_operand(sum);
}

// Starts a warpgroup's 64 rows of a times b, one slice deep, as one group for warpgroup_wait().
template <class T, bool kTransposed, int kColumns>
__device__ void start_multiply(Fragment<kColumns>& sums, void const* a, void const* b,
                               bool accumulate) {
  using cute::SM90::GMMA::Major, cute::SM90::GMMA::ScaleOut;
  using Element = std::conditional_t<std::is_same_v<T, __half>, cute::half_t, cute::bfloat16_t>;
  using Shape = cute::Shape<cute::_64, cute::Int<kColumns>, cute::_16>;
  using Instruction =
      decltype(cute::SM90::GMMA::ss_op_selector<Element, Element, float, Shape, Major::K,
                                                kTransposed ? Major::K : Major::MN>());
  // An instruction is 16 deep: 32 bytes along a row, or 16 rows. Descriptors count 16 bytes.
  constexpr int kWidthB = kTransposed ? kSliceDepth : box_width(kColumns);
  constexpr int kStepA = 2, kStepB = kTransposed ? 2 : 2 * kWidthB;
  uint64_t const first_a = matrix_descriptor<kSliceDepth>(a);
  uint64_t const first_b = matrix_descriptor<kWidthB>(b);

  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kSliceDepth / 16; ++step) {
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      Instruction::fma(first_a + step * kStepA, first_b + step * kStepB, sums.values[kIndex]...,
                       accumulate || step > 0 ? ScaleOut::One : ScaleOut::Zero);
    }(std::make_index_sequence<kColumns / 2>{});
  }
  cute::warpgroup_commit_batch();
}

}  // namespace trt_fuse::hopper

// The main loop for any GPU, type and alignment: mma.sync where the GPU has it for the type, and
// FP32 arithmetic in the same layout where it hasn't. Each warp takes 32 rows of the tile.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "device/arch.cuh"
#include "device/launch.cuh"
#include "gemm/fragment.cuh"

namespace trt_fuse::portable {

using WarpFragment = Fragment<kPortableTileColumns>;
constexpr int kWarpFragments = 2;

template <class T>
constexpr int kSliceDepth = 64 / sizeof(T);

// Part of a matrix, in shared memory. A vector of padding spreads its rows over the banks.
template <class T, int kRows, int kColumns>
struct alignas(kVectorBytes) Slice {
  static constexpr int kWidth = kVectorWidth<T>;
  T at[kRows][kColumns + kWidth];

  // Fills kHeight x kBreadth of the slice, at (into_row, into_column), from the matrix at (top,
  // left). What lies beyond the matrix becomes zero. Complete after await_block_copies().
  template <int kHeight = kRows, int kBreadth = kColumns>
  __device__ void start_copy(Matrix const& matrix, int top, int left, bool aligned,
                             int into_row = 0, int into_column = 0) {
    auto const inside = [&](int row, int column) {
      return top + row < matrix.rows && left + column < matrix.columns;
    };
    auto const source = [&](int row, int column) {
      return as<T>(matrix.data) + int64_t{top + row} * matrix.pitch + left + column;
    };
    if (!aligned) {
#pragma unroll 8
      for (int i = threadIdx.y; i < kHeight * kBreadth; i += kPortableThreads) {
        int const row = i / kBreadth, column = i % kBreadth;
        at[into_row + row][into_column + column] =
            inside(row, column) ? *source(row, column) : T(0);
      }
      return;
    }
#pragma unroll
    for (int start = 0; start < kHeight * kBreadth; start += kPortableThreads * kWidth) {
      unsigned const i = start + threadIdx.y * kWidth;
      int const row = i / kBreadth, column = i % kBreadth;
      T* const target = &at[into_row + row][into_column + column];
      inside(row, column) ? start_vector_copy(target, source(row, column))
                          : Packed<T>{}.store(target);
    }
  }

  // Four 8x8 matrices of 16-bit values, whose rows start where each eighth of the warp says.
  template <class Load>
  __device__ Array<uint32_t, 4> matrices(int row, int column) const {
    Array<uint32_t, 4> words;
    Load::copy(reinterpret_cast<cute::uint128_t const&>(at[row][column]), words[0], words[1],
               words[2], words[3]);
    return words;
  }
};

template <class T, bool kTransposed>
struct Stage {
  Slice<T, kTileRows, kSliceDepth<T>> a;
  std::conditional_t<kTransposed, Slice<T, kPortableTileColumns, kSliceDepth<T>>,
                     Slice<T, kSliceDepth<T>, kPortableTileColumns>>
      b;
};

template <class T>
#if __CUDA_ARCH__ >= 800
constexpr bool kHasTensorCores = sizeof(T) == 2;
#else
constexpr bool kHasTensorCores = std::is_same_v<T, __half>;
#endif

// Adds 16 rows of a times 8 columns of b, 16 deep.
template <class T>
__device__ void multiply_add(float* c, Array<uint32_t, 4> const& a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  using Atom = std::conditional_t<std::is_same_v<T, __half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                  cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  Atom::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b0, b1, c[0], c[1], c[2], c[3]);
#else
  using Atom = cute::SM75_16x8x8_F32F16F16F32_TN;
  Atom::fma(c[0], c[1], c[2], c[3], a[0], a[1], b0, c[0], c[1], c[2], c[3]);
  Atom::fma(c[0], c[1], c[2], c[3], a[2], a[3], b1, c[0], c[1], c[2], c[3]);
#endif
}

template <class T, bool kTransposed>
__device__ void accumulate(WarpFragment (&sums)[kWarpFragments], Stage<T, kTransposed> const& stage,
                           int top)
  requires kHasTensorCores<T>
{
  using Load = cute::SM75_U32x4_LDSM_N;
  using LoadTransposed = cute::SM75_U16x8_LDSM_T;
  int const down = lane() % 16, across = lane() / 16 * 8;
#pragma unroll
  for (int k = 0; k < kSliceDepth<T>; k += 16) {
    Array<uint32_t, 4> a[kWarpFragments];
#pragma unroll
    for (int i = 0; i < kWarpFragments; ++i) {
      a[i] = stage.a.template matrices<Load>(top + i * kFragmentRows + down, k + across);
    }
#pragma unroll
    for (int pair = 0; pair < WarpFragment::kPairs; pair += 2) {
      auto const b =
          kTransposed
              ? stage.b.template matrices<Load>(8 * pair + across + down % 8, k + down / 8 * 8)
              : stage.b.template matrices<LoadTransposed>(k + down, 8 * pair + across);
#pragma unroll
      for (int i = 0; i < kWarpFragments; ++i) {
        multiply_add<T>(&sums[i].at(0, pair, 0), a[i], b[0], b[1]);
        multiply_add<T>(&sums[i].at(0, pair + 1, 0), a[i], b[2], b[3]);
      }
    }
  }
}

template <class T, bool kTransposed>
__device__ void accumulate(WarpFragment (&sums)[kWarpFragments], Stage<T, kTransposed> const& stage,
                           int top) {
#pragma unroll 2
  for (int k = 0; k < kSliceDepth<T>; ++k) {
    float a[2 * kWarpFragments];
#pragma unroll
    for (int i = 0; i < 2 * kWarpFragments; ++i) a[i] = stage.a.at[top + WarpFragment::row(i)][k];
#pragma unroll
    for (int j = 0; j < 2 * WarpFragment::kPairs; ++j) {
      int const column = WarpFragment::column(j / 2) + j % 2;
      float const b = kTransposed ? stage.b.at[column][k] : stage.b.at[k][column];
#pragma unroll
      for (int i = 0; i < 2 * kWarpFragments; ++i) sums[i / 2].at(i % 2, j / 2, j % 2) += a[i] * b;
    }
  }
}

template <class T, bool kTransposed, class Epilogue>
__global__ void __launch_bounds__(kPortableThreads, 2)
    multiply(Product const product, TileOrder const order, bool const aligned,
             __grid_constant__ Epilogue const epilogue) {
  __shared__ Stage<T, kTransposed> stages[2];
  auto const [batch, row, column] = order.place(blockIdx.x);
  auto const of_batch = [batch = batch](Matrix matrix) {
    matrix.data = as<T>(matrix.data) + int64_t{batch} * matrix.rows * matrix.pitch;
    return matrix;
  };
  auto const start_copies = [&, row = row, column = column](int slice) {
    constexpr int kDepth = kSliceDepth<T>, kParts = Epilogue::kGated ? 2 : 1;
    constexpr int kColumns = kPortableTileColumns / kParts;
    int const k = slice * kDepth;
    auto& stage = stages[slice % 2];
    stage.a.start_copy(of_batch(product.matrix_a()), row, k, aligned);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      Matrix const b = of_batch(product.matrix_b(part ? product.gate : product.b));
      if constexpr (kTransposed) {
        stage.b.template start_copy<kColumns, kDepth>(b, column, k, aligned, part * kColumns, 0);
      } else {
        stage.b.template start_copy<kDepth, kColumns>(b, k, column, aligned, 0, part * kColumns);
      }
    }
  };

  int const top = threadIdx.y / kWarpSize * kWarpFragments * kFragmentRows;
  int const slices = ceil_div(product.depth, kSliceDepth<T>);
  WarpFragment sums[kWarpFragments]{};
  await_previous_kernel();
#pragma unroll 1
  for (int slice = -1; slice < slices; ++slice) {
    await_block_copies();  // and every warp is done with the stage that is overwritten next
    if (slice + 1 < slices) start_copies(slice + 1);
    if (slice >= 0) accumulate(sums, stages[slice % 2], top);
  }
#pragma unroll
  for (int i = 0; i < kWarpFragments; ++i) {
    TilePlace const place{batch, row + top + i * kFragmentRows, column};
    epilogue.finish(sums[i], place, epilogue.before(place));
  }
}

template <class T, bool kTransposed, class Epilogue>
void launch_product(Product const& product, ProductPlan const& plan, Epilogue const& epilogue,
                    cudaStream_t stream) {
  launch(multiply<T, kTransposed, Epilogue>, plan.shape, stream, product, plan.order, plan.aligned,
         epilogue);
}

}  // namespace trt_fuse::portable

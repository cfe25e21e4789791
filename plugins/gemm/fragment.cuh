// What a main loop hands to an epilogue. Both loops use the tensor cores' own layout, so one
// epilogue serves both.
//
// An epilogue has `before(place)`, which may start loads for the main loop to hide, and
// `finish(fragment, place, what before() returned)`. Whole warps call both. Its
// kGated says whether it is for a gated product.
#pragma once

#include "device/vector.cuh"
#include "gemm/launch_rule.h"

namespace trt_fuse {

constexpr int kFragmentRows = 16;

// These kernels' blocks lie along y, as launch() makes them for teams of one thread.
__device__ inline int lane() { return threadIdx.y % kWarpSize; }

// A thread's part of a warp's 16 rows: of two rows, two columns in every eight.
template <int kColumns>
struct Fragment {
  static constexpr int kPairs = kColumns / 8;

  float values[4 * kPairs];

  __device__ static int row(int half) { return lane() / 4 + 8 * half; }
  __device__ static int column(int pair) { return 8 * pair + lane() % 4 * 2; }

  __device__ float& at(int half, int pair, int i) { return values[4 * pair + 2 * half + i]; }

  template <class T>
  __device__ Packed<T, 2> rounded(int half, int pair) {
    return Packed<T, 2>::rounded({at(half, pair, 0), at(half, pair, 1)});
  }
};

// Writes the product straight from registers, whatever its alignment.
template <class T>
struct DirectStore {
  static constexpr bool kGated = false;

  T* y;
  int rows;
  int columns;

  __device__ bool before(TilePlace) const {
    return columns % 2 == 0 && reinterpret_cast<uintptr_t>(y) % (2 * sizeof(T)) == 0;
  }

  template <int kColumns>
  __device__ void finish(Fragment<kColumns>& fragment, TilePlace place, bool in_pairs) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int const row = place.row + fragment.row(half);
      if (row >= rows) continue;
      T* const target = y + (int64_t{place.batch} * rows + row) * columns;
#pragma unroll
      for (int pair = 0; pair < fragment.kPairs; ++pair) {
        int const column = place.column + fragment.column(pair);
        Packed<T, 2> const rounded = fragment.template rounded<T>(half, pair);
        if (column + 1 < columns) {
          rounded.store(target + column, in_pairs);
        } else if (column < columns) {
          target[column] = rounded.elements()[0];
        }
      }
    }
  }
};

}  // namespace trt_fuse

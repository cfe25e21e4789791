// Threads go through y in order, and fetch each element from wherever it lies. That is all it takes
// if the last axis stays, or if the axes that move are so short that the cache holds them.
#pragma once

#include "device/arch.cuh"
#include "device/vector.cuh"
#include "ops/transpose/launch_rule.h"

namespace trt_fuse {

template <class T>
__global__ void __launch_bounds__(kSmallBlockThreads)
    gather_elements(T const* x, T* y, __grid_constant__ AxisMap const sources) {
  constexpr int kSlots = kGatherSlots;
  int const first = blockIdx.x * kSlots * kSmallBlockThreads + threadIdx.y;
  int64_t offsets[kSlots];
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    offsets[slot] = min(first + slot * kSmallBlockThreads, sources.count - 1);
  }
  sources.to_offsets(offsets);
  await_previous_kernel(x + offsets[kSlots - 1]);

  T held[kSlots];
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) held[slot] = x[offsets[slot]];
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    int const index = first + slot * kSmallBlockThreads;
    if (index < sources.count) y[index] = held[slot];
  }
}

// The same, a vector of y at a time. The last axis is no shorter than a vector, so a vector has
// parts of at most two of its runs, and only two places have to be worked out.
template <class T>
__global__ void __launch_bounds__(kSmallBlockThreads, 8)
    gather_vectors(T const* x, T* y, __grid_constant__ AxisMap const sources) {
  constexpr int kWidth = kVectorWidth<T>;
  constexpr int kStep = kSmallBlockThreads * kWidth;
  int const first = blockIdx.x * kGatherVectorSlots * kStep + threadIdx.y * kWidth;
  int64_t const stride = sources.strides[0];
  int64_t ends[2 * kGatherVectorSlots];  // each vector's first and last element
  int in_first_run[kGatherVectorSlots];
#pragma unroll
  for (int slot = 0; slot < kGatherVectorSlots; ++slot) {
    int const start = min(first + slot * kStep, sources.count - kWidth);
    ends[2 * slot] = start;
    ends[2 * slot + 1] = start + kWidth - 1;
    in_first_run[slot] = sources.extents[0].divisor - sources.extents[0].divide(start).remainder;
  }
  sources.to_offsets(ends);
  await_previous_kernel(x + ends[0]);

  Array<T, kWidth> held[kGatherVectorSlots];
#pragma unroll
  for (int slot = 0; slot < kGatherVectorSlots; ++slot) {
    T const* const head = x + ends[2 * slot];
    T const* const tail = x + ends[2 * slot + 1] - (kWidth - 1) * stride;
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      held[slot][i] = (i < in_first_run[slot] ? head : tail)[i * stride];
  }
#pragma unroll
  for (int slot = 0; slot < kGatherVectorSlots; ++slot) {
    int const start = first + slot * kStep;
    if (start + kWidth <= sources.count) {
      bit_cast<Packed<T>>(held[slot]).store(y + start);
    } else if (start < sources.count) {  // this vector was moved back, to end where y does
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        int const index = sources.count - kWidth + i;
        if (index >= start) y[index] = held[slot][i];
      }
    }
  }
}

}  // namespace trt_fuse

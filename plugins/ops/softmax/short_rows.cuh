// The axis is last, and its rows are short and not whole vectors. A block moves many of them
// through shared memory as one run, and there a few lanes take each row, kSlots elements apiece.
#pragma once

#include "device/block_copy.cuh"
#include "device/launch_sizes.h"
#include "ops/softmax/launch_rule.h"
#include "ops/softmax/scores.cuh"

namespace trt_fuse {

// In place. `count` is how many elements of the row lie at or after this lane's first.
template <int kSlots, class T>
__device__ void normalize_short_row(T* first, int count, float scale, bool log) {
  int const lanes = blockDim.x;
  auto const holds = [&](int slot) { return slot < sure_slots(kSlots) || slot * lanes < count; };
  Floats<kSlots> values;
  OnlineSoftmax row;
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    values[slot] = holds(slot) ? score_of(float(first[slot * lanes]), scale) : -CUDART_INF_F;
    row.max = fmaxf(row.max, values[slot]);
  }
  row.max = max_of_lanes(row.max, lanes);

  // With the whole row at hand, each exp is worked out once and kept.
#pragma unroll
  for (float& value : values.items) {
    float const power = fast_exp(value -= row.max);
    row.sum += power;
    if (!log) value = power;
  }
  row.sum = reduce_lanes(Sums<1>{{row.sum}}, lanes).terms[0];

  float const factor = log ? 1 : fast_reciprocal(row.sum);
  float const offset = log ? -row.log_sum() : 0;
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    if (holds(slot)) first[slot * lanes] = T(fmaf(values[slot], factor, offset));
  }
}

template <class T, int kSlots>
__global__ void __launch_bounds__(kSmallBlockThreads, 8)
    softmax_short_rows(SoftmaxArguments const args, int const tile_rows) {
  int64_t const first_row = int64_t{blockIdx.x} * tile_rows;
  int const elements = min(int64_t{tile_rows}, args.outer - first_row) * args.classes;
  T const* const x = static_cast<T const*>(args.x) + first_row * args.classes;
  T* const tile = dynamic_shared<T>(0) + vector_phase(x);
  await_previous_kernel(x);
  start_copy_in(tile, x, elements);
  await_block_copies();

  // The tile has room for whole passes. Teams past its last row work on whatever lies there, since
  // their warp's shuffles need them.
#pragma unroll 1
  for (int pass = 0; pass < elements; pass += blockDim.y * args.classes) {
    normalize_short_row<kSlots>(tile + pass + threadIdx.y * args.classes + threadIdx.x,
                                args.classes - threadIdx.x, args.scale, args.log);
  }
  __syncthreads();
  copy_out(static_cast<T*>(args.y) + first_row * args.classes, tile, elements);
}

}  // namespace trt_fuse

// Two classes, hard labels and the loss alone. A row is a single load, so staging it would cost
// more than all its arithmetic.
#pragma once

#include "ops/softmax_cross_entropy/launch_rule.h"
#include "ops/softmax_cross_entropy/loss.cuh"

namespace trt_fuse {

template <class Loss>
__global__ void __launch_bounds__(kLossBlockThreads)
    pairs(__grid_constant__ CrossEntropyArguments const args) {
  using T = typename Loss::Logit;
  constexpr int kRows = kPairsPerThread;
  Loss loss(args);
  await_previous_kernel();
  for (int64_t row = (int64_t{blockIdx.x} * blockDim.y + threadIdx.y) * kRows; row < args.outer;
       row += int64_t{gridDim.x} * blockDim.y * kRows) {
    HardLabels<kRows> const labels(args, args.labels, row);
    Floats<2 * kRows> const logits =
        Packed<T, 2 * kRows>::load(static_cast<T const*>(args.logits) + 2 * row).floats();
    Floats<kRows> losses;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      Floats<2> const pair{logits[2 * i], logits[2 * i + 1]};
      OnlineSoftmax softmax;
      softmax.add(pair);
      int const label = labels.decode(args, i);
      losses[i] = loss.finish(softmax, label, label == 1 ? pair[1] : pair[0]);
    }
    loss.store_rows(row, losses);
  }
  loss.store_block_totals();
}

}  // namespace trt_fuse

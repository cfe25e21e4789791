// Classes are contiguous, but a row is too short to be read in vectors. A block moves many rows
// through shared memory as one run, and there each thread takes whole rows.
#pragma once

#include "device/block_copy.cuh"
#include "ops/softmax_cross_entropy/launch_rule.h"
#include "ops/softmax_cross_entropy/loss.cuh"

namespace trt_fuse {

template <class Loss, class T, class Target>
__device__ auto summarize_short_row(Loss const& loss, T const* logits, Target const* targets,
                                    int classes) {
  typename Loss::Summary summary;
  int index = 0;
  auto const add_in_groups = [&]<int N>(Floats<N> x) {
#pragma unroll 1
    for (; index + N <= classes; index += N) {
      Floats<N> t;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        x[i] = float(logits[index + i]);
        t[i] = loss.soft() ? float(targets[index + i]) : 0;
      }
      loss.add(summary, x, t, index);
    }
  };
  add_in_groups(Floats<8>{});
  add_in_groups(Floats<2>{});
  add_in_groups(Floats<1>{});
  return summary;
}

template <class Loss>
__global__ void __launch_bounds__(kLossBlockThreads)
    short_rows(__grid_constant__ CrossEntropyArguments const args, RowTileLayout const layout) {
  using T = typename Loss::Logit;
  using Target = typename Loss::SoftLabel;
  T* const logits = dynamic_shared<T>(0);
  Target* const targets = dynamic_shared<Target>(layout.labels_offset);
  int32_t* const label_words = dynamic_shared<int32_t>(layout.labels_offset);
  int const words_per_label = size_of(args.label_type) / sizeof(int32_t);

  Loss loss(args);
  await_previous_kernel();
  for (int64_t first_row = int64_t{blockIdx.x} * layout.rows; first_row < args.outer;
       first_row += int64_t{gridDim.x} * layout.rows) {
    int const rows = min(int64_t{layout.rows}, args.outer - first_row);
    int64_t const first = first_row * args.classes;
    start_copy_in(logits, static_cast<T const*>(args.logits) + first, rows * args.classes);
    if (loss.soft()) {
      start_copy_in(targets, static_cast<Target const*>(args.labels) + first, rows * args.classes);
    } else {
      start_copy_in(label_words,
                    static_cast<int32_t const*>(args.labels) + first_row * words_per_label,
                    rows * words_per_label);
    }
    await_block_copies();

#pragma unroll 1
    for (int row = threadIdx.y; row < rows; row += blockDim.y) {
      T* const x = logits + row * args.classes;
      auto const summary = summarize_short_row(loss, x, targets + row * args.classes, args.classes);
      int const label = HardLabels<1>(args, label_words, row).decode(args);
      float const picked = float(x[max(label, 0)]);
      loss.store_rows(first_row + row, Floats<1>{loss.finish(summary, label, picked)});
      if (args.extra) {
        for (int i = 0; i < args.classes; ++i) x[i] = T(loss.extra(summary, float(x[i])));
      }
    }

    if (args.extra) {
      __syncthreads();
      copy_out(static_cast<T*>(args.extra) + first, logits, rows * args.classes);
    }
    __syncthreads();  // the next rows overwrite these
  }
  loss.store_block_totals();
}

}  // namespace trt_fuse

// The class axis is not last. Neighbouring threads take neighbouring positions, kWidth each, and
// walk down the classes; where positions are few, a team shares out the classes.
#pragma once

#include "ops/softmax_cross_entropy/launch_rule.h"
#include "ops/softmax_cross_entropy/loss.cuh"

namespace trt_fuse {

// A few classes of kWidth positions, all loaded before any is used.
template <class Loss, int kWidth>
struct ClassBatch {
  using T = typename Loss::Logit;
  using Target = typename Loss::SoftLabel;
  static constexpr int kClasses = kWidth == 1 ? 8 : (Loss::kDense && sizeof(T) == 4 ? 2 : 4);

  Packed<T, kWidth> logits[kClasses];
  Packed<Target, kWidth> targets[kClasses];
  int count = 0;

  __device__ ClassBatch(CrossEntropyArguments const& args, int64_t column, int first, bool soft) {
    int64_t element = column + first * args.inner;
#pragma unroll
    for (int slot = 0; slot < kClasses; ++slot, element += team_size() * args.inner) {
      logits[slot] = Packed<T, kWidth>::filled(-CUDART_INF_F);
      targets[slot] = {};
      if (first + slot * team_size() >= args.classes) continue;
      ++count;
      logits[slot] = logits[slot].load(static_cast<T const*>(args.logits) + element);
      if (soft)
        targets[slot] = targets[slot].load(static_cast<Target const*>(args.labels) + element);
    }
  }

  template <class Element>
  __device__ static Floats<kClasses> column_of(Packed<Element, kWidth> const (&rows)[kClasses],
                                               int position) {
    Floats<kClasses> values;
#pragma unroll
    for (int slot = 0; slot < kClasses; ++slot)
      values[slot] = float(rows[slot].elements()[position]);
    return values;
  }
};

// A position's summary, and its label's logit. That is picked out as it passes, since fetching it
// afterwards would cost a sector for each position.
template <class Summary>
struct ColumnSummary {
  Summary summary;
  float picked = 0;

  __device__ void merge(ColumnSummary const& other) {
    summary.merge(other.summary);
    picked += other.picked;
  }
};

template <class Loss, int kWidth>
__global__ void __launch_bounds__(kLossBlockThreads, Loss::kDense ? 2 : 4)
    columns(__grid_constant__ CrossEntropyArguments const args) {
  using T = typename Loss::Logit;
  using Batch = ClassBatch<Loss, kWidth>;
  int const step = team_size();
  int const stride = Batch::kClasses * step;
  int64_t const rows_per_block = blockDim.y * kWidth;

  Loss loss(args);
  await_previous_kernel();
  for (int64_t first_row = blockIdx.x * rows_per_block; first_row < args.rows();
       first_row += gridDim.x * rows_per_block) {
    // A team past the end repeats the block's first rows, and writes nothing.
    bool const live = first_row + threadIdx.y * kWidth < args.rows();
    int64_t const row = first_row + (live ? threadIdx.y * kWidth : 0);
    int64_t const column = row + row / args.inner * (args.classes - 1) * args.inner;

    HardLabels<kWidth> const stored_labels(args, args.labels, row);
    Batch batch(args, column, team_rank(), loss.soft());
    int labels[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) labels[i] = stored_labels.decode(args, i);

    ColumnSummary<typename Loss::Summary> positions[kWidth];
#pragma unroll 1
    for (int first = team_rank();;) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        auto const x = Batch::column_of(batch.logits, i);
        loss.add(positions[i].summary, x, Batch::column_of(batch.targets, i), first, step,
                 batch.count);
#pragma unroll
        for (int slot = 0; slot < Batch::kClasses; ++slot) {
          if (labels[i] == first + slot * step) positions[i].picked = x[slot];
        }
      }
      first += stride;
      if (first >= args.classes) break;
      batch = Batch(args, column, first, loss.soft());
    }
    if (step > 1) {
#pragma unroll
      for (auto& position : positions) position = reduce_team(position);
    }
    if (!live) continue;

    if (team_rank() == 0) {
      Floats<kWidth> losses;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        losses[i] = loss.finish(positions[i].summary, labels[i], positions[i].picked);
      }
      loss.store_rows(row, losses);
    }
    if (!args.extra) continue;
#pragma unroll 1
    for (int first = team_rank(); first < args.classes; first += stride) {
      batch = Batch(args, column, first, false);
#pragma unroll
      for (int slot = 0; slot < Batch::kClasses; ++slot) {
        if (slot >= batch.count) break;
        Floats<kWidth> values = batch.logits[slot].floats();
#pragma unroll
        for (int i = 0; i < kWidth; ++i) values[i] = loss.extra(positions[i].summary, values[i]);
        T* const extra = static_cast<T*>(args.extra) + column + (first + slot * step) * args.inner;
        Packed<T, kWidth>::rounded(values).store(extra);
      }
    }
  }
  loss.store_block_totals();
}

}  // namespace trt_fuse

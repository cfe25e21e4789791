// Any axis. Neighbouring teams take neighbouring positions, kWidth each, and a team's threads share
// out the classes and hold them in registers. Where they don't fit, all but the last batch is read
// again.
#pragma once

#include "launch_rules/softmax.h"
#include "softmax/scores.cuh"

namespace trt_fuse {

template <int kWidth>
struct ColumnSoftmaxes {
  OnlineSoftmax positions[kWidth];

  __device__ void merge(ColumnSoftmaxes const& other) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) positions[i].merge(other.positions[i]);
  }
};

// A thread's classes `first`, `first + step` and so on, of kWidth positions.
template <class T, int kWidth, int kSlots>
class ColumnBatch {
 public:
  __device__ ColumnBatch(int classes, int64_t inner, int step)
      : classes_(classes), step_(step), inner_(inner) {}

  __device__ void load(T const* column, int first) {
    first_ = first;
    T const* source = column + first * inner_;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot, source += step_ * inner_) {
      if (holds(slot)) slots_[slot] = Packed<T, kWidth>::load(source);
    }
  }

  // A group at a time: enough to share the cost of raising the max, and few empty slots.
  __device__ void add_to(ColumnSoftmaxes<kWidth>& softmaxes, float scale) const {
#pragma unroll
    for (int group = 0; group < kSlots; group += kColumnGroup) {
      if (!holds(group)) break;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        Floats<kColumnGroup> scores;
#pragma unroll
        for (int slot = group; slot < group + kColumnGroup; ++slot) {
          scores[slot - group] = holds(slot) ? score(slot, i, scale) : -CUDART_INF_F;
        }
        softmaxes.positions[i].add(scores);
      }
    }
  }

  __device__ void store(T* column, Array<Normalizer, kWidth> const& normalize, float scale) const {
    T* destination = column + first_ * inner_;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot, destination += step_ * inner_) {
      if (!holds(slot)) break;
      Floats<kWidth> results;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) results[i] = normalize[i](score(slot, i, scale));
      Packed<T, kWidth>::rounded(results).store(destination);
    }
  }

 private:
  __device__ bool holds(int slot) const { return slot * step_ < classes_ - first_; }
  __device__ float score(int slot, int position, float scale) const {
    return score_of(float(slots_[slot].elements()[position]), scale);
  }

  int classes_;
  int step_;
  int64_t inner_;
  int first_;
  Packed<T, kWidth> slots_[kSlots];
};

template <class T, int kWidth, int kSlots>
__global__ void __launch_bounds__(kSoftmaxThreads, 2) softmax_columns(SoftmaxArguments const args) {
  constexpr bool kShared = kSlots > kColumnGroup;  // otherwise, a team is one thread
  ClusterReduction<ColumnSoftmaxes<kWidth>, kShared> const reduce_cluster;
  int64_t const position = (int64_t{Cluster::index()} * blockDim.y + threadIdx.y) * kWidth;
  int64_t const image = position / args.inner;
  int64_t const column = position + image * (args.classes - 1) * args.inner;
  T const* const x = static_cast<T const*>(args.x) + column;
  int const classes = image < args.outer ? args.classes : 0;
  int const step = kShared ? Cluster::size() * team_size() : 1;
  int first = kShared ? Cluster::rank() * team_size() + team_rank() : 0;
  ColumnBatch<T, kWidth, kSlots> batch(classes, args.inner, step);
  await_previous_kernel(x);

  ColumnSoftmaxes<kWidth> softmaxes;
#pragma unroll 1
  for (;; first += kSlots * step) {
    batch.load(x, first);
    batch.add_to(softmaxes, args.scale);
    if (!kShared || first + kSlots * step >= classes) break;
  }
  if constexpr (kShared) softmaxes = reduce_cluster(reduce_team(softmaxes));

  Array<Normalizer, kWidth> normalize;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) normalize[i] = {softmaxes.positions[i], args.log};
#pragma unroll 1
  for (;; batch.load(x, first)) {
    batch.store(static_cast<T*>(args.y) + column, normalize, args.scale);
    if ((first -= kSlots * step) < 0) break;
  }
}

}  // namespace trt_fuse

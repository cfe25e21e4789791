// Any axis. Neighbouring teams take neighbouring positions, kWidth each, and a team's threads share
// out the classes and hold them in registers. Where they don't fit, all but the last batch is read
// again.
#pragma once

#include "ops/softmax/launch_rule.h"
#include "ops/softmax/scores.cuh"

namespace trt_fuse {

template <int kWidth>
struct ColumnSoftmaxes {
  OnlineSoftmax positions[kWidth];

  __device__ void merge(ColumnSoftmaxes const& other) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) positions[i].merge(other.positions[i]);
  }
};

template <bool kLargest, class Unit>
__device__ Unit extreme(Unit a, Unit b) {
  if constexpr (std::is_same_v<Unit, float>) {
    return kLargest ? fmaxf(a, b) : fminf(a, b);
  } else if constexpr (sizeof(Unit) == 2) {
    return kLargest ? __hmax(a, b) : __hmin(a, b);
  } else {
    return kLargest ? __hmax2(a, b) : __hmin2(a, b);
  }
}

// A thread's classes `first`, `first + step` and so on, of kWidth positions.
template <class T, int kWidth, int kSlots>
class ColumnBatch {
 public:
  __device__ ColumnBatch(int classes, int64_t inner, int step)
      : classes_(classes), step_(step), inner_(inner) {}

  // Slots past the end repeat the one before, so that neither loads nor the max need a test.
  __device__ void load(T const* column, int first) {
    first_ = first;
    T const* source = column + (holds(0) ? first : 0) * inner_;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      slots_[slot] = Packed<T, kWidth>::load(source);
      if (holds(slot + 1)) source += step_ * inner_;
    }
  }

  __device__ void add_to(ColumnSoftmaxes<kWidth>& softmaxes, float scale) const {
    if (!holds(0)) return;
    Floats<kWidth> const tops = scores_of(scale < 0 ? extremes<false>() : extremes<true>(), scale);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) softmaxes.positions[i].raise_max(tops[i]);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!holds(slot)) break;
      Floats<kWidth> const scores = scores_of(slots_[slot].floats(), scale);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) softmaxes.positions[i].add_up_to_max(Floats<1>{scores[i]});
    }
  }

  __device__ void store(T* column, Array<Normalizer, kWidth> const& normalize, float scale) const {
    T* destination = column + first_ * inner_;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot, destination += step_ * inner_) {
      if (!holds(slot)) break;
      Floats<kWidth> values = scores_of(slots_[slot].floats(), scale);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = normalize[i](values[i]);
      Packed<T, kWidth>::rounded(values).store(destination);
    }
  }

 private:
  __device__ bool holds(int slot) const { return slot * step_ < classes_ - first_; }

  // Each position's largest or smallest value. 16-bit types are compared in pairs, unconverted.
  template <bool kLargest>
  __device__ Floats<kWidth> extremes() const {
    using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
    using Unit = std::conditional_t<sizeof(T) == 2 && kWidth % 2 == 0, Pair, T>;
    constexpr int kUnits = kWidth * sizeof(T) / sizeof(Unit);
    auto best = bit_cast<Array<Unit, kUnits>>(slots_[0]);
#pragma unroll
    for (int slot = 1; slot < kSlots; ++slot) {
      auto const units = bit_cast<Array<Unit, kUnits>>(slots_[slot]);
#pragma unroll
      for (int i = 0; i < kUnits; ++i) {
        best[i] = extreme<kLargest>(best[i], units[i]);
      }
    }
    return bit_cast<Packed<T, kWidth>>(best).floats();
  }

  int classes_;
  int step_;
  int64_t inner_;
  int first_;
  Packed<T, kWidth> slots_[kSlots];
};

template <class T, int kWidth, int kSlots>
__global__ void __launch_bounds__(kSoftmaxThreads, 2) softmax_columns(SoftmaxArguments const args) {
  constexpr bool kShared = kSlots > kFewClasses;  // otherwise, a team is one thread
  ClusterReduction<ColumnSoftmaxes<kWidth>, kShared> const reduce_cluster;
  int64_t const position = (int64_t{Cluster::index()} * blockDim.y + threadIdx.y) * kWidth;
  int64_t const image = position / args.inner;
  int64_t const column = position + image * (args.classes - 1) * args.inner;
  bool const live = image < args.outer;
  T const* const x = static_cast<T const*>(args.x) + (live ? column : 0);
  int const classes = live ? args.classes : 0;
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

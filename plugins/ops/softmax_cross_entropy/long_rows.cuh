// Classes are contiguous. A team streams each row in vectors; a cluster of blocks may share one.
#pragma once

#include "ops/softmax_cross_entropy/launch_rule.h"
#include "ops/softmax_cross_entropy/loss.cuh"

namespace trt_fuse {

// This thread's share of one row, taken kBatch vectors at a time.
template <class Loss, int kBatch>
class RowShare {
  using T = typename Loss::Logit;
  using Target = typename Loss::SoftLabel;
  using Summary = typename Loss::Summary;
  static constexpr int kWidth = kVectorWidth<T>;

 public:
  __device__ RowShare(CrossEntropyArguments const& args, int64_t row, bool vectorized)
      : first_element_(row * args.classes),
        logits_(static_cast<T const*>(args.logits) + first_element_),
        run_(logits_, row < args.outer ? args.classes : 0, vectorized),
        rank_(Cluster::rank() * team_size() + team_rank()),
        step_(Cluster::size() * team_size()),
        batch_start_(rank_) {}

  __device__ T const* first_address() const { return logits_ + run_.vector_start(rank_); }
  __device__ bool leads() const { return rank_ == 0; }
  __device__ float logit(int index) const { return float(logits_[index]); }

  __device__ Summary summarize(Loss const& loss, void const* labels) {
    Target const* const targets = static_cast<Target const*>(labels) + first_element_;
    Summary summary;
#pragma unroll 1
    for (;; batch_start_ += kBatch * step_) {
      load_batch();
      if constexpr (Loss::kDense) {
        Packed<Target, kWidth> t[kBatch]{};
        if (loss.soft()) for_batch([&](int slot, int at) { t[slot] = t[slot].load(targets + at); });
        for_batch([&](int slot, int at) {
          loss.add(summary, batch_[slot].floats(), t[slot].floats(), at);
        });
      } else {
        summary.raise_max(bit_cast<Packed<T, kBatch * kWidth>>(batch_).max());
        for_batch([&](int slot, int) { summary.add_up_to_max(batch_[slot].floats()); });
      }
      if (batch_start_ + kBatch * step_ >= run_.vectors) break;
    }
    for_loose([&](int index) {
      float const target = loss.soft() ? float(targets[index]) : 0;
      loss.add(summary, Floats<1>{logit(index)}, Floats<1>{target}, index);
    });
    return summary;
  }

  // Backwards: the last batch is still in registers, and those just before it in the cache.
  __device__ void write_extra(Loss const& loss, Summary const& summary, void* tensor) {
    T* const extra = static_cast<T*>(tensor) + first_element_;
#pragma unroll 1
    for (;; load_batch()) {
      for_batch([&](int slot, int at) {
        Packed<T>::rounded(loss.extra(summary, batch_[slot].floats())).store(extra + at);
      });
      if ((batch_start_ -= kBatch * step_) < 0) break;
    }
    for_loose([&](int index) { extra[index] = T(loss.extra(summary, logit(index))); });
  }

 private:
  __device__ void load_batch() {
#pragma unroll
    for (Packed<T>& vector : batch_) vector = Packed<T>::filled(-CUDART_INF_F);
    for_batch([&](int slot, int at) { batch_[slot] = Packed<T>::load(logits_ + at); });
  }

  template <class Visitor>
  __device__ void for_batch(Visitor visit) const {
#pragma unroll
    for (int slot = 0; slot < kBatch; ++slot) {
      int const vector = batch_start_ + slot * step_;
      if (vector < run_.vectors) visit(slot, run_.vector_start(vector));
    }
  }

  template <class Visitor>
  __device__ void for_loose(Visitor visit) const {
#pragma unroll 1
    for (int i = rank_; i < run_.loose; i += step_) visit(run_.loose_element(i));
  }

  int64_t first_element_;
  T const* logits_;
  PeeledRun<T> run_;
  int rank_;
  int step_;
  int batch_start_;  // in vectors
  Packed<T> batch_[kBatch];
};

template <class Loss, int kBatch>
__global__ void __launch_bounds__(kLongRowThreads, 2)
    long_rows(__grid_constant__ CrossEntropyArguments const args, bool const vectorized) {
  Loss loss(args);
  ClusterReduction<typename Loss::Summary> const reduce_cluster;
  int64_t const row = int64_t{Cluster::index()} * blockDim.y + threadIdx.y;
  RowShare<Loss, kBatch> share(args, row, vectorized);
  bool const finishes = share.leads() && row < args.outer;
  await_previous_kernel(share.first_address());

  HardLabels<1> const labels(args, args.labels, min(row, args.outer - 1));
  auto const partial = share.summarize(loss, args.labels);
  int const label = labels.decode(args);
  float const picked = finishes && !loss.soft() && label >= 0 ? share.logit(label) : 0;
  auto const summary = reduce_cluster(reduce_team(partial));
  if (finishes) loss.store_rows(row, Floats<1>{loss.finish(summary, label, picked)});
  if (args.extra) share.write_extra(loss, summary, args.extra);
  loss.store_block_totals();
}

}  // namespace trt_fuse

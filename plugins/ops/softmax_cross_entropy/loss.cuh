// The arithmetic of the loss, apart from how any kernel walks through memory.
//
//   row loss = -(1 - e) w[y] log p[y]  -  sum over k of q[k] log p[k]
//   q[k]     = w[k] ((1 - e) t[k] + e / classes)
//
// Soft labels t have no first term. Hard labels y have t = 0, so without smoothing, no second.
#pragma once

#include <math_constants.h>

#include "device/online_softmax.cuh"
#include "device/team.cuh"
#include "ops/softmax_cross_entropy/labels.cuh"

namespace trt_fuse {

// Softmax's denominator and the dense term, in one pass. The term is kept relative to the running
// max: the sum of q * logit would cancel when the logits share a large offset.
struct DenseSummary : OnlineSoftmax {
  float mass = 0;    // sum of q
  float moment = 0;  // sum of q * (logit - max)

  __device__ float moment_about(float new_max) const {
    return mass == 0 ? moment : fmaf(mass, max - new_max, moment);
  }

  __device__ void merge(DenseSummary const& other) {
    float const new_max = fmaxf(max, other.max);
    moment = moment_about(new_max) + other.moment_about(new_max);
    mass += other.mass;
    OnlineSoftmax::merge(other);
  }
};

__device__ inline DenseSummary reduce_lanes(DenseSummary const& summary, int lanes) {
  float const max = max_of_lanes(summary.max, lanes);
  Sums<3> const own{{summary.sum_about(max), summary.mass, summary.moment_about(max)}};
  Floats<3> const total = reduce_lanes(own, lanes).terms;
  return {{max, total[0]}, total[1], total[2]};
}

struct alignas(8) Totals {
  float loss = 0;
  float weight = 0;  // what a mean divides by

  __device__ void merge(Totals const& other) {
    loss += other.loss;
    weight += other.weight;
  }
};

// Logits are T. Soft labels, which only a dense loss can have, are Target.
template <class T, class Target, bool kIsDense>
class Loss {
 public:
  using Logit = T;
  using SoftLabel = Target;
  using Summary = std::conditional_t<kIsDense, DenseSummary, OnlineSoftmax>;
  static constexpr bool kDense = kIsDense;

  __device__ explicit Loss(CrossEntropyArguments const& args) : args_(args) {}

  __device__ bool soft() const { return kDense && args_.soft_labels(); }

  // Adds `count` classes, `step` apart from `first`. Any further logits must be -inf.
  template <int N>
  __device__ void add(Summary& summary, Floats<N> const& logits, Floats<N> const& targets,
                      int first, int step = 1, int count = N) const {
    if constexpr (kDense) {
      Floats<N> const q = coefficients(targets, first, step, count);
      Floats<N> terms;
      if (args_.from_probabilities) {
#pragma unroll
        for (int i = 0; i < N; ++i) terms[i] = __logf(logits[i]);
      } else {
        DenseSummary const before = summary;
        summary.add(logits);
        summary.moment = before.moment_about(summary.max);
#pragma unroll
        for (int i = 0; i < N; ++i) terms[i] = logits[i] - summary.max;
      }
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (i < count) {
          summary.mass += q[i];
          summary.moment = fmaf(q[i], terms[i], summary.moment);
        }
      }
    } else {
      summary.add(logits);
    }
  }

  // Returns the row's loss and counts it in the totals. `picked` is the logit of its label.
  __device__ float finish(Summary const& summary, int label, float picked) {
    Totals row{0, 1};
    if constexpr (kDense) {
      row.loss = (args_.from_probabilities ? 0 : summary.mass * summary.log_sum()) - summary.moment;
    }
    if (!soft()) {
      if (label >= 0) {
        if (args_.weights) row.weight = weight(label);
        float const log_p =
            args_.from_probabilities ? __logf(picked) : summary.log_probability(picked);
        row.loss -= (1 - args_.label_smoothing) * row.weight * log_p;
      } else {
        row = {label == kIgnoredLabel ? 0 : CUDART_NAN_F, 0};
      }
    }
    totals_.merge(row);
    return row.loss;
  }

  template <int N>
  __device__ void store_rows(int64_t first_row, Floats<N> const& losses) const {
    if (args_.reduction != Reduction::kNone) return;
    bit_cast<Packed<float, N>>(losses).store(args_.loss + first_row);
  }

  template <int N>
  __device__ Floats<N> extra(Summary const& summary, Floats<N> values) const {
    if (args_.extra_output == ExtraOutput::kSoftmax) {
#pragma unroll
      for (float& value : values.items) value = summary.probability(value);
    } else {
#pragma unroll
      for (float& value : values.items) value = summary.log_probability(value);
    }
    return values;
  }

  __device__ float extra(Summary const& summary, float logit) const {
    return extra(summary, Floats<1>{logit})[0];
  }

  // Every thread must call it, last. In a cluster, only the first block finishes rows.
  __device__ void store_block_totals() const {
    if (args_.reduction == Reduction::kNone || Cluster::rank() > 0) return;
    Totals const block = reduce_block(totals_);
    if (block_rank() == 0) static_cast<Totals*>(args_.workspace)[Cluster::index()] = block;
  }

 private:
  __device__ float weight(int index) const {
    return float_or<T>(args_.weights, args_.weight_type, index);
  }

  template <int N>
  __device__ Floats<N> coefficients(Floats<N> targets, int first, int step, int count) const {
    float const uniform = __fdividef(args_.label_smoothing, args_.classes);
#pragma unroll
    for (float& target : targets.items) target = fmaf(1 - args_.label_smoothing, target, uniform);
    if (args_.weights) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (i < count) targets[i] *= weight(first + i * step);
      }
    }
    return targets;
  }

  CrossEntropyArguments const& args_;
  Totals totals_;
};

}  // namespace trt_fuse

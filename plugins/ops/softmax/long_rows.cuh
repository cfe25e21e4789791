// The axis is last. A team holds a row in its registers, across a cluster if need be, so x is read
// once. Of a row too long for that, all but the last batch is read again.
#pragma once

#include "ops/softmax/launch_rule.h"
#include "ops/softmax/scores.cuh"

namespace trt_fuse {

// x and y have the same vector_phase, and a row has no more loose elements than threads.
template <class T, int kBatch>
__global__ void __launch_bounds__(kSoftmaxThreads, 2)
    softmax_long_rows(SoftmaxArguments const args) {
  LayeredClusterReduction<OnlineSoftmax> const reduce;
  int64_t const row = int64_t{Cluster::index()} * blockDim.y + threadIdx.y;
  T const* const x = static_cast<T const*>(args.x) + row * args.classes;
  PeeledRun<T> const run(x, row < args.outer ? args.classes : 0, true);
  int const rank = Cluster::rank() * team_size() + team_rank();
  int const step = Cluster::size() * team_size();

  auto const* const x_vectors = reinterpret_cast<Packed<T> const*>(x + run.head);
  int first = rank;  // the batch's first vector
  Packed<T> batch[kBatch];
  auto const for_batch = [&](auto visit) {
#pragma unroll
    for (int slot = 0; slot < kBatch; ++slot) {
      int const vector = first + slot * step;
      if (vector < run.vectors) visit(batch[slot], vector);
    }
  };
  auto const load_batch = [&] {
    for_batch([&](Packed<T>& held, int vector) { held = x_vectors[vector]; });
  };
  await_previous_kernel(x);

  int const loose_at = rank < run.loose ? run.loose_element(rank) : -1;
  T const loose = loose_at >= 0 ? x[loose_at] : T{};
  OnlineSoftmax partial;
#pragma unroll 1
  for (;; first += kBatch * step) {
    load_batch();
    for_batch([&](Packed<T> held, int) { partial.add(scores_of(held.floats(), args.scale)); });
    if (first + kBatch * step >= run.vectors) break;
  }
  float const loose_score = score_of(float(loose), args.scale);
  if (loose_at >= 0) partial.add(Floats<1>{loose_score});

  Normalizer const normalize(reduce(partial), args.log);
  T* const y = static_cast<T*>(args.y) + row * args.classes;
  if (loose_at >= 0) y[loose_at] = T(normalize(loose_score));
  auto* const y_vectors = reinterpret_cast<Packed<T>*>(y + run.head);
  // Backwards, since the batches just before the last are the likeliest to be in the cache.
#pragma unroll 1
  for (;; load_batch()) {
    for_batch([&](Packed<T> held, int vector) {
      auto values = scores_of(held.floats(), args.scale);
#pragma unroll
      for (float& value : values.items) value = normalize(value);
      y_vectors[vector] = Packed<T>::rounded(values);
    });
    if ((first -= kBatch * step) < 0) break;
  }
}

}  // namespace trt_fuse

// The product's epilogue: reduces each row of a tile of logits to one number.
#pragma once

#include <math_constants.h>

#include "device/online_softmax.cuh"
#include "gemm/fragment.cuh"
#include "ops/linear_cross_entropy/kernel.h"
#include "ops/softmax_cross_entropy/labels.cuh"

namespace trt_fuse {

template <class T>
struct Summarize {
  static constexpr bool kGated = false;

  LinearCrossEntropyArguments args;
  LogitSummaries summaries;

  __device__ Array<HardLabels<1>, 2> before(TilePlace place) const {
    auto const label = [&](int half) {
      int const row = min(place.row + Fragment<8>::row(half), args.product.rows - 1);
      return HardLabels<1>(args.loss, args.loss.labels, row);
    };
    return {label(0), label(1)};
  }

  template <int kColumns>
  __device__ void finish(Fragment<kColumns>& logits, TilePlace place,
                         Array<HardLabels<1>, 2> const& labels) const {
    constexpr int kValues = 2 * Fragment<kColumns>::kPairs;
    if (args.bias || place.column + kColumns > args.product.columns)
      add_bias_and_mask(logits, place);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Floats<kValues> values;
#pragma unroll
      for (int i = 0; i < kValues; ++i) values[i] = logits.at(half, i / 2, i % 2);
      OnlineSoftmax softmax;
      softmax.add(values);
      softmax = reduce_lanes(softmax, 4);

      int const row = place.row + logits.row(half);
      if (row >= args.product.rows) continue;
      if (lane() % 4 == 0) {
        summaries.log_sums[int64_t{place.column / kColumns} * args.product.rows + row] =
            softmax.max + softmax.log_sum();
      }
      // Registers can't be indexed, so the rare thread that holds the label looks through its own.
      int const label = labels[half].decode(args.loss);
      unsigned const offset = label - place.column - logits.column(0);
      if (label < 0 || offset >= kColumns || offset % 8 >= 2) continue;
      float picked = 0;
#pragma unroll
      for (int i = 0; i < kValues; ++i) picked = offset == i / 2 * 8 + i % 2 ? values[i] : picked;
      summaries.picked[row] = picked;
    }
  }

 private:
  template <int kColumns>
  __device__ void add_bias_and_mask(Fragment<kColumns>& logits, TilePlace place) const {
#pragma unroll
    for (int i = 0; i < 2 * logits.kPairs; ++i) {
      int const column = place.column + logits.column(i / 2) + i % 2;
      bool const exists = column < args.product.columns;
      float const bias = exists && args.bias ? float(static_cast<T const*>(args.bias)[column]) : 0;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float& logit = logits.at(half, i / 2, i % 2);
        logit = exists ? logit + bias : -CUDART_INF_F;
      }
    }
  }
};

}  // namespace trt_fuse

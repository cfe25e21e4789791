// Cross-entropy of the logits x * weight^T + bias, which never reach memory.
#pragma once

#include "gemm/launch_rule.h"
#include "ops/softmax_cross_entropy/kernel.h"

namespace trt_fuse {

// Where the product leaves what the loss needs.
struct LogitSummaries {
  float* log_sums;  // (column tiles, rows): the log of a tile's sum of exponentials
  float* picked;    // (rows): the logit of each row's label
};

struct LinearCrossEntropyArguments {
  Product product;             // one batch, with b transposed
  void const* bias;            // (classes), of the product's type; may be null
  CrossEntropyArguments loss;  // hard labels, no smoothing; its logits are unused
};

// A block of the kernel that turns summaries into losses takes this many rows.
constexpr int kFinishedRows = 32;

constexpr size_t linear_cross_entropy_workspace_bytes(int64_t rows, int64_t classes) {
  int64_t const totals = 2 * ceil_div(rows, kFinishedRows);
  return (totals + rows * (ceil_div(classes, kPortableTileColumns) + 1)) * sizeof(float) +
         kVectorBytes;
}

void linear_cross_entropy(LinearCrossEntropyArguments arguments, cudaStream_t stream);

void summarize_on_hopper(LinearCrossEntropyArguments const& arguments, LogitSummaries summaries,
                         ProductPlan const& plan, cudaStream_t stream);

}  // namespace trt_fuse

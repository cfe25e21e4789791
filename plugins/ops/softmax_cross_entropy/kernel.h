// Cross-entropy of logits seen as (outer, classes, inner). A row is one (outer, inner) position.
#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>

#include "device/element_type.h"

namespace trt_fuse {

enum class Reduction { kNone, kSum, kMean };
enum class ExtraOutput { kNone, kSoftmax, kLogSoftmax };

constexpr int32_t kNoIgnoreIndex = std::numeric_limits<int32_t>::min();

// For a sum or a mean, each block leaves its total loss and weight in the workspace. There are at
// most this many blocks, or one for each of `outer`.
constexpr int64_t kMaxReducingBlocks = 4096;

constexpr size_t reduction_workspace_bytes(int64_t outer) {
  return std::max(outer, kMaxReducingBlocks) * 2 * sizeof(float) + kVectorBytes;
}

struct CrossEntropyOptions {
  Reduction reduction = Reduction::kMean;
  ExtraOutput extra_output = ExtraOutput::kNone;
  int32_t ignore_index = kNoIgnoreIndex;
  float label_smoothing = 0;
  bool from_probabilities = false;
};

struct CrossEntropyArguments : CrossEntropyOptions {
  void const* logits;
  void const* labels;   // (outer, inner) integers, or floats shaped like the logits
  void const* weights;  // (classes); may be null
  float* loss;          // (outer, inner), or one value
  void* extra;          // shaped and typed like the logits
  void* workspace;      // may hold anything
  int64_t outer;
  int64_t inner;
  int classes;
  ElementType type;
  ElementType label_type;
  ElementType weight_type;  // FP32 or `type`

  __host__ __device__ int64_t rows() const { return outer * inner; }
  __host__ __device__ bool soft_labels() const {
    return label_type != ElementType::kInt32 && label_type != ElementType::kInt64;
  }
  // Whether the loss has a term for every class, not just for the label's.
  bool dense() const { return soft_labels() || label_smoothing != 0; }
};

void softmax_cross_entropy(CrossEntropyArguments arguments, cudaStream_t stream);

// For a sum or a mean, adds up the totals that `blocks` blocks have left in the workspace.
void reduce_block_totals(CrossEntropyArguments const& arguments, int blocks, cudaStream_t stream);

}  // namespace trt_fuse

// Non-causal attention with 8-bit products. One pass normalizes, rotates and quantizes Q, K and V
// into tiles in the workspace, and a second attends to those. A third may merge partial outputs.
#pragma once

#include "ops/qk_rope/kernel.h"

namespace trt_fuse {

constexpr int kLargestHeadSize = 128;

// The type of the probabilities and V. The first is FP8 on Hopper, and FP16 on other GPUs.
enum class ValuePrecision { kAuto, kFloat16 };

enum Role { kQueries, kKeys, kValues, kRoles };

struct AttentionArguments {
  QkRopeArguments inputs[kRoles];  // each as its sides[0]; V has no norm or rotation
  int32_t const* mask;             // null, or (batch or 1, keys), with 0 for a key to ignore
  int64_t mask_batch_stride;
  void* output;  // (batch, queries, heads * head size)
  float scale;
  ValuePrecision precision;
};

// Enough for any GPU. It needs only the extents of the inputs.
size_t attention_workspace_bytes(AttentionArguments const& arguments);

void attention_8bit(AttentionArguments const& arguments, void* workspace, cudaStream_t stream);

}  // namespace trt_fuse

// What lies between the projections and attention, for queries and keys together: an optional
// RMSNorm, the joining of two streams of tokens, and an optional rotary embedding.
#pragma once

#include "device/element_type.h"

namespace trt_fuse {

enum class HeadNorm { kNone, kPerHead, kAllHeads };
// Which two channels of a head are rotated together: 2i and 2i + 1, or i and i + half.
enum class Rotation { kNone, kInterleaved, kHalves };

// A tensor of (batch, tokens, heads, head size) with any strides, in elements, but the last.
struct HeadTensor {
  void* data;
  int64_t batch_stride;
  int64_t token_stride;
  int64_t head_stride;
};

// The queries, or the keys.
struct QkSide {
  HeadTensor inputs[2];    // for each stream
  void const* weights[2];  // of the norm: (head size) or (heads * head size)
  HeadTensor output;
  int heads;  // 0 leaves this side out
};

struct QkRopeArguments {
  QkSide sides[2];
  void const* cos;  // (batch or 1, tokens, table_width)
  void const* sin;
  int64_t table_batch_stride;
  int batch;
  int tokens;        // of both streams
  int first_tokens;  // of the first stream
  int head_size;
  int rotary_size;  // how many of a head's channels are rotated
  int table_width;  // rotary_size, or half that if a pair shares its entry
  float epsilon;
  HeadNorm norm;
  Rotation rotation;
  ElementType type;
  ElementType weight_type;  // FP32 or `type`
  ElementType table_type;   // FP32 or `type`
};

void qk_rope(QkRopeArguments const& arguments, cudaStream_t stream);

}  // namespace trt_fuse

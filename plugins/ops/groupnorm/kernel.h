// activation(GroupNorm(x + addend)), for x of (images, channels, pixels).
#pragma once

#include <cstddef>

#include "device/element_type.h"

namespace trt_fuse {

enum class Activation { kNone, kSilu };

// When groups are shared out over two launches, the first leaves partial moments in the workspace.
constexpr int kMaxPartialMoments = 16384;
constexpr size_t kGroupNormWorkspaceBytes = kMaxPartialMoments * 4 * sizeof(float) + kVectorBytes;

// The most channels for which kHWC8 is offered.
constexpr int kMaxChannelsLastGroupNorm = 4096;

struct GroupNormArguments {
  void const* x;
  void const* gamma;
  void const* beta;
  void const* addend;  // (images, channels) or (1, channels), of x's type; may be null
  void* y;
  void* workspace;  // may hold anything
  int64_t images;
  int64_t pixels;
  int channels;
  int groups;
  int addend_stride;  // between images: `channels` or 0
  float epsilon;
  ElementType type;
  ElementType parameter_type;  // FP32 or `type`
  Activation activation;
  bool channels_last;  // x and y are 16-bit (images, pixels, channels padded to a multiple of 8)
};

void groupnorm(GroupNormArguments arguments, cudaStream_t stream);

}  // namespace trt_fuse

// What the plugin and a pointwise kernel agree on. Engines store such kernels compiled, so this is
// a stored format: a change needs a new `convention`, beside this one.
#pragma once

#ifndef __CUDACC_RTC__
#include <cuda_runtime_api.h>

#include <cstdint>
#endif

namespace trt_fuse {

constexpr int kMaxPointwiseInputs = 8;
constexpr int kMaxPointwiseOutputs = 4;
constexpr int kMaxPointwiseAxes = 8;
constexpr int kPointwiseThreads = 256;

// A step is one vector of the narrowest tensor or, where vectors don't fit, one element.
__host__ __device__ constexpr int pointwise_width(int narrowest_bytes) {
  return 16 / narrowest_bytes;
}

// A thread's steps, all loaded before any is used: enough to keep memory busy.
__host__ __device__ constexpr int pointwise_batch(int width, bool broadcasts,
                                                  int input_bytes_per_element) {
  if (width == 1) return 4;
  return broadcasts || width * input_bytes_per_element < 32 ? 2 : 1;
}

struct PointwiseArguments {
  void const* inputs[kMaxPointwiseInputs];
  void* outputs[kMaxPointwiseOutputs];
  int64_t elements;
  int axes;

  // The innermost first, with those merged that every input walks alike.
  struct Axis {
    int64_t extent;
    uint32_t multiplier;  // with `shift`, divides numbers below 2^31 by `extent`
    uint32_t shift;
    int64_t strides[kMaxPointwiseInputs];  // in elements; 0 where an input is broadcast
  } axis[kMaxPointwiseAxes];
};

}  // namespace trt_fuse

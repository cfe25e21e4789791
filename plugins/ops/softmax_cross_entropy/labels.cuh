#pragma once

#include "device/vector.cuh"
#include "ops/softmax_cross_entropy/kernel.h"

namespace trt_fuse {

// What a hard label decodes to when it is not a class.
constexpr int kIgnoredLabel = -1;
constexpr int kOutOfRangeLabel = -2;

// N neighbouring hard labels of either width. Loading is apart from decoding so that a thread can
// start its other loads before it has to wait for this one.
template <int N>
class HardLabels {
 public:
  __device__ HardLabels(CrossEntropyArguments const& args, void const* labels, int64_t first) {
    if (args.label_type == ElementType::kInt64) {
      wide_ = Packed<int64_t, N>::load(static_cast<int64_t const*>(labels) + first);
    } else if (args.label_type == ElementType::kInt32) {
      narrow_ = Packed<int32_t, N>::load(static_cast<int32_t const*>(labels) + first);
    }
  }

  __device__ int decode(CrossEntropyArguments const& args, int i = 0) const {
    int64_t const label =
        args.label_type == ElementType::kInt64 ? wide_.elements()[i] : narrow_.elements()[i];
    if (label == args.ignore_index && args.ignore_index != kNoIgnoreIndex) return kIgnoredLabel;
    return static_cast<uint64_t>(label) < args.classes ? label : kOutOfRangeLabel;
  }

 private:
  Packed<int64_t, N> wide_{};
  Packed<int32_t, N> narrow_{};
};

}  // namespace trt_fuse

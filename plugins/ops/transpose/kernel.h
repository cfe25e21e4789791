// Copies a tensor with its axes in another order.
#pragma once

#include <array>
#include <span>

#include "device/element_type.h"

namespace trt_fuse {

constexpr int kMaxTransposeRank = 8;

// y is dense. Each of its axes has an extent, and a stride in x.
struct TransposeArguments {
  struct Axis {
    int64_t extent;
    int64_t stride;  // in elements
  };

  void const* x;
  void* y;
  int element_bytes;
  int rank = 0;
  std::array<Axis, kMaxTransposeRank> axes{};  // innermost first

  int64_t elements() const {
    int64_t product = 1;
    for (Axis const& axis : std::span(axes).first(rank)) product *= axis.extent;
    return product;
  }
};

void transpose(TransposeArguments const& arguments, cudaStream_t stream);

}  // namespace trt_fuse

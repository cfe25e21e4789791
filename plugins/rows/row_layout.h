// The rows that a kernel works on, and which row of each operand goes with each. Operands broadcast
// as in NumPy along every axis but the last, so none has to be expanded in memory.
#pragma once

#include <initializer_list>
#include <span>

#include "device/divisor.h"

namespace trt_fuse {

struct RowLayout {
  using Shape = std::span<int64_t const>;
  static constexpr int kMaxOperands = 6;
  static constexpr int kMaxAxes = 7;

  // An axis of the result, or several neighbours along which every operand broadcasts alike.
  struct Axis {
    Divisor extent;
    int strides[kMaxOperands];  // in rows; 0 where the operand broadcasts
  };

  int64_t rows;
  int channels;
  int inner_axes = 0;
  Axis inner[kMaxAxes - 1]{};  // innermost first
  int outer_strides[kMaxOperands]{};

  // An operand that is absent has the empty shape. Its offsets are 0, so its address stays null.
  RowLayout(Shape result, std::initializer_list<Shape> operands);

  // Sets offsets[i] to the element at which operand i's part of `row` starts.
  template <int kOperands>
  __host__ __device__ void locate(int64_t row, int64_t (&offsets)[kOperands]) const {
    if (inner_axes == 0) {  // the usual case, and the only one with 2^31 rows or more
      for (int i = 0; i < kOperands; ++i) offsets[i] = outer_strides[i] ? row * channels : 0;
      return;
    }
    int rest = row, operand_rows[kOperands]{};
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int axis = 0; axis < inner_axes; ++axis) {
      auto const [outer, index] = inner[axis].extent.divide(rest);
      rest = outer;
      for (int i = 0; i < kOperands; ++i) operand_rows[i] += index * inner[axis].strides[i];
    }
    for (int i = 0; i < kOperands; ++i) {
      offsets[i] = int64_t{operand_rows[i] + rest * outer_strides[i]} * channels;
    }
  }
};

}  // namespace trt_fuse

#pragma once

#include "device/element_type.h"
#include "device/launch_shape.h"

namespace trt_fuse {

// The most threads that share a row.
constexpr int kRowThreads = 512;

struct RowPlan {
  LaunchShape shape;
  bool in_registers;  // false if rows are too long for that, or are not whole aligned vectors
};

RowPlan plan_rows(int64_t rows, int channels, int values_per_thread, ElementType type,
                  bool aligned);

}  // namespace trt_fuse

#pragma once

#include <array>

#include "device/gpu.h"
#include "device/launch_shape.h"
#include "softmax/kernel.h"

namespace trt_fuse {

constexpr int kSoftmaxThreads = 512;

// How many vectors of a long row a thread may hold.
inline constexpr std::array kSoftmaxRowBatches{4, 8};
// How many elements of a short row. Times a power of two, one of these comes close to any length.
inline constexpr std::array kShortRowSlots{4, 10, 14};

// A thread holds kColumnSlots classes, each kColumnBytes wide if alignment allows. Where a group is
// all the classes, it holds just that, a whole vector wide.
constexpr int kColumnGroup = 4;
constexpr int kColumnSlots = 3 * kColumnGroup;
constexpr int kColumnBytes = 8;

enum class SoftmaxWalk { kLongRows, kShortRows, kColumns };

struct SoftmaxPlan {
  SoftmaxWalk walk;
  LaunchShape shape;
  int slots;          // how many loads a thread holds
  int width = 1;      // the elements in each
  int tile_rows = 0;  // for short rows, a block's share
};

SoftmaxPlan plan_launch(SoftmaxArguments const& args, Gpu const& gpu);

}  // namespace trt_fuse

#pragma once

#include <array>

#include "device/gpu.h"
#include "device/launch_shape.h"
#include "ops/softmax/kernel.h"

namespace trt_fuse {

constexpr int kSoftmaxThreads = 512;

// How many vectors of a long row a thread may hold.
inline constexpr std::array kSoftmaxRowBatches{4, 8};
// How many elements of a short row. Times a power of two, one of these comes close to any length.
inline constexpr std::array kShortRowSlots{4, 14, 20};
// How many of those slots every lane is sure to fill, so that they need no test.
__host__ __device__ constexpr int sure_slots(int slots) { return slots > 4 ? slots / 2 : 1; }

// A thread holds kColumnSlots classes, each kColumnBytes wide if alignment allows. If there are
// only a few, it holds them all, a whole vector wide.
constexpr int kColumnSlots = 12;
constexpr int kColumnBytes = 8;
constexpr int kFewClasses = 4;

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

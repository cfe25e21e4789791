#pragma once

#include <array>

#include "device/gpu.h"
#include "device/launch_shape.h"
#include "ops/softmax_cross_entropy/kernel.h"

namespace trt_fuse {

// The largest block of the loss kernels that keep many values in registers.
constexpr int kLossBlockThreads = 256;

constexpr int kLongRowThreads = 512;
// How many vectors of a long row a thread may have in flight.
inline constexpr std::array kRowBatches{2, 8};

constexpr int kPairsPerThread = 2;
// Positions for each thread. Eight 16-bit ones take so many registers that few warps fit.
constexpr int kColumnWidth = 4;

enum class Walk { kLongRows, kShortRows, kPairs, kColumns, kLabelsOnly };

struct RowTileLayout {
  int rows = 0;
  int labels_offset = 0;  // in bytes; the logits come first
};

struct CrossEntropyPlan {
  Walk walk;
  LaunchShape shape;
  bool vectorized = false;
  int row_batch = 0;
  RowTileLayout row_tile;
};

CrossEntropyPlan plan_launch(CrossEntropyArguments const& args, Gpu const& gpu);

LaunchShape plan_final_sum(int blocks);

}  // namespace trt_fuse

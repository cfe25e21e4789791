#pragma once

#include "device/gpu.h"
#include "device/launch_shape.h"
#include "ops/add_layernorm/kernel.h"

namespace trt_fuse {

// How many of its row's values a thread of the add-LayerNorm kernel holds.
constexpr int kAddLayerNormChannels = 24;
constexpr int kAddLayerNormThreads = 512;

struct AddLayerNormPlan {
  LaunchShape shape;
  bool held;  // false if rows are not whole aligned vectors, or don't fit in registers
};

AddLayerNormPlan plan_launch(AddLayerNormArguments const& args, Gpu const& gpu);

}  // namespace trt_fuse

// Arithmetic that the launch rules share. An op's launch rule decides which kernel runs, and in
// what shape, as a pure function of sizes, alignment and the GPU.
#pragma once

#include <algorithm>
#include <bit>

#include "device/gpu.h"

namespace trt_fuse {

constexpr int kMaxLayers = 64;  // CUDA's limit on blockDim.z
// Many small blocks keep memory busier than a few large ones: some load while others compute.
constexpr int kSmallBlockThreads = 128;

inline int most_cluster_blocks(Gpu const& gpu) { return gpu.runs_sm90_code ? 8 : 1; }

inline int64_t floor_power_of_two(int64_t value) {
  return std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(value, 1)));
}

inline int64_t ceil_power_of_two(int64_t value) {
  return std::bit_ceil(static_cast<uint64_t>(value));
}

inline int clamped(int64_t value, int low, int high) {
  return std::clamp<int64_t>(value, low, high);
}

}  // namespace trt_fuse

#pragma once

#include "device/divisor.h"
#include "device/gpu.h"
#include "ops/attention_8bit/tiles.h"

namespace trt_fuse::attention {

// How many query tiles a multiprocessor takes at once in the mma.sync kernel. With small heads, a
// third is worth a few spills, if it fits in shared memory. Code for sm_80 also runs on sm_86,
// where it doesn't.
__host__ __device__ constexpr int resident_tiles(int size, int code_arch) {
  return size == 64 && (code_arch == 90 || code_arch == 100) ? 3 : 2;
}

// That kernel's last wave may fill little of the GPU. Its query tiles then each go to several
// blocks, which take a part of the keys and leave their partial outputs in the workspace.
struct KeySplit {
  int whole_tiles;  // these come first
  int partials = 0;
  Divisor split_tiles;
  int part_length = 0;  // in key tiles; the last part may be shorter
};

// The most that any GPU needs. It never falls as the tiles grow.
int most_partials(Tiles const& tiles);

KeySplit plan_key_split(Tiles const& tiles, Gpu const& gpu);

}  // namespace trt_fuse::attention

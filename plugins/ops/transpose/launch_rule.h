#pragma once

#include "device/launch_shape.h"
#include "device/launch_sizes.h"
#include "ops/transpose/layout.h"

namespace trt_fuse {

// A launch numbers the elements of y in 31 bits, so a huge tensor takes several.
constexpr int64_t kMaxTransposeElements = 1 << 30;

// How many elements, or vectors put together from elements, a gathering thread has in flight.
constexpr int kGatherSlots = 4;
constexpr int kGatherVectorSlots = 2;

constexpr int kMaxVectorTileThreads = 256;

constexpr int kSectorBytes = 32;
constexpr int kElementTileSide = 64;
__host__ __device__ constexpr int element_tile_threads(int element_bytes, int height) {
  constexpr int kBytesInFlight = 64;
  return height * kElementTileSide * element_bytes / kBytesInFlight;
}
// For columns that split sectors: at least eight sectors.
__host__ __device__ constexpr int tall_tile_height(int element_bytes) {
  return element_bytes == 2 ? 2 * kElementTileSide : kElementTileSide;
}

// A thread moves kPlaneSlots pieces of planes. Some neighbouring lanes cover a stretch of one.
constexpr int kPlaneSlots = 4;
__host__ __device__ constexpr int plane_lanes(bool vectorized) {
  return vectorized ? 4 : kWarpSize;
}
__host__ __device__ constexpr int plane_piece_pixels(bool vectorized, int element_bytes) {
  return vectorized ? kVectorBytes / element_bytes : 4;
}

enum class TransposeWalk { kGather, kVectorTiles, kElementTiles, kInterleave, kSeparate };

struct TransposePlan {
  TransposeWalk walk;
  LaunchShape shape;
  int element_bytes;  // more than the tensor's, where neighbours move together
  bool vectorized = false;
  AxisMap sources;       // for kGather
  TransposeTiles tiles;  // for the others
};

// Takes 1 to kMaxTransposeElements elements. The choice is the same on every GPU.
TransposePlan plan_launch(TransposeArguments const& args);

// Cuts y in two. It must have more than one element.
std::array<TransposeArguments, 2> halves_of(TransposeArguments const& args);

}  // namespace trt_fuse

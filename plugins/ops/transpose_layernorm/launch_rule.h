#pragma once

#include <array>
#include <optional>

#include "device/divisor.h"
#include "device/gpu.h"
#include "device/launch_shape.h"
#include "ops/transpose_layernorm/kernel.h"

namespace trt_fuse {

enum class TileAccess {
  kChannelsFirst,  // loads run along the pixels; stores are vectors of channels
  kClustered,      // the same, and the blocks of a cluster may share out the channels
  kChannelsLast,   // loads and stores are vectors of channels
  kStaged,         // any strides, any alignment; stores go through shared memory
};

// What one thread of the transpose-LayerNorm kernel holds.
struct ThreadTile {
  TileAccess access;
  int pixels;
  int channels;
  int lanes;  // 0 if it is chosen at run time, which makes the reductions longer
  // Loading gamma and beta along with x hides their latency, but takes registers.
  bool preloads;

  // Sets the compiler's budget of registers.
  __host__ __device__ constexpr int max_block_threads() const {
    int const registers = (pixels + preloads) * channels;
    return registers <= 32 ? 1024 : registers <= 48 ? 768 : 512;
  }
  bool operator==(ThreadTile const&) const = default;
};

// Channels-first: in general, when all blocks run at once, for few pixels, and for an odd number.
constexpr ThreadTile kWideTile{TileAccess::kChannelsFirst, 2, 24, 4, false};
constexpr ThreadTile kOneWaveTile{TileAccess::kChannelsFirst, 2, 24, 4, true};
constexpr ThreadTile kNarrowTile{TileAccess::kClustered, 2, 16, 8, true};
constexpr ThreadTile kOddTile{TileAccess::kChannelsFirst, 1, 24, 4, false};
constexpr ThreadTile kRowTile{TileAccess::kChannelsLast, 1, 24, 0, true};
// For output rows that are not whole aligned vectors.
constexpr ThreadTile kStagedTile{TileAccess::kStaged, 4, 6, 0, false};
constexpr ThreadTile kOddStagedTile{TileAccess::kStaged, 1, 12, 0, false};

// Each is compiled for each type.
inline constexpr std::array kThreadTiles{kWideTile, kOneWaveTile, kNarrowTile,   kOddTile,
                                         kRowTile,  kStagedTile,  kOddStagedTile};

struct TileLayout {
  Divisor tiles_per_image;
  int64_t image_stride;  // of x, in elements
  int64_t channel_stride;
  int64_t pixel_stride;
  int block_channels;   // fewer than all if a cluster shares them out
  int thread_channels;  // when staged
  int staging_bytes;    // for one output
  float inverse_channels;
};

struct LayerNormPlan {
  LaunchShape shape;
  TileLayout layout;
  std::optional<ThreadTile> tile;  // none if the channels don't fit in registers
};

LayerNormPlan plan_launch(TransposeLayerNormArguments const& args, Gpu const& gpu);

}  // namespace trt_fuse

#pragma once

#include <array>

#include "device/divisor.h"
#include "device/gpu.h"
#include "device/launch_shape.h"
#include "ops/groupnorm/kernel.h"

namespace trt_fuse {

constexpr int kGroupNormThreads = 512;
constexpr int kGroupNormBlocksPerMultiprocessor = 2;

// A thread has `size` vectors of `width` elements in flight.
struct Batch {
  int width;
  int size;

  bool operator==(Batch const&) const = default;
};

// What is compiled, in rising size for each width. An unused slot still costs instructions, which
// a kernel of a few microseconds feels. Channels-first vectors are 16 bytes, or single elements.
inline constexpr std::array kChannelsFirstSizes{2, 4};
inline constexpr std::array kChannelsLastBatches{Batch{1, 8}, Batch{2, 8}, Batch{2, 16},
                                                 Batch{4, 4}, Batch{4, 8}};

// A slab is what is normalized together: a group of one image or, channels-last, a few neighbouring
// groups. It is cut into parts, one for each block. Channels-last parts take turns at the pixels,
// so that together they move through memory in order.
struct SlabLayout {
  Divisor parts;
  Divisor slabs_per_image;
  Divisor channels_per_group;
  Divisor vectors_per_row;    // a row is a channel or, channels-last, a slab's part of a pixel
  Divisor vectors_per_group;  // channels-last: in one row
  Divisor pixel_step;         // channels-last: from one of a thread's pixels to the next
  int rows_per_pass;          // channels-last: how many pixels a block's threads read at once
  int part_length;            // channels-first: in vectors
  float inverse_group_size;
};

struct GroupNormPlan {
  LaunchShape shape;
  SlabLayout layout;
  Batch batch;
  // A slab's parts are one cluster, or else take two launches: to measure, then to normalize.
  bool one_launch;
};

GroupNormPlan plan_launch(GroupNormArguments const& args, Gpu const& gpu);

}  // namespace trt_fuse

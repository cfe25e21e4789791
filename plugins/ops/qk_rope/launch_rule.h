#pragma once

#include "device/launch_shape.h"
#include "ops/qk_rope/kernel.h"

namespace trt_fuse {

// A thread holds one vector of each of this many heads, all of the query or all of the key.
constexpr int kHeadsPerThread = 4;
constexpr int kQkRopeThreads = 768;

struct QkRopePlan {
  LaunchShape shape;  // a team for each token
  int query_layers;   // the team's other layers take the key
  bool in_registers;  // false if a token is too large for that, or is not whole aligned vectors
};

// Whether every tensor can be read and written in aligned pieces of `width` elements.
bool has_whole_vectors(QkRopeArguments const& args, int width);

QkRopePlan plan_launch(QkRopeArguments const& args);

}  // namespace trt_fuse

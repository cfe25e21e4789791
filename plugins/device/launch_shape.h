#pragma once

#include <cstdint>

namespace trt_fuse {

constexpr int kMaxBlockThreads = 1024;

// Where a team has several layers, the most that teams * layers may be.
constexpr int kMaxTeamLayers = 256;
// Where a cluster has several blocks, the most that teams * blocks may be.
constexpr int kMaxClusterTeams = 64;
// And where its layers post their values directly, the most that teams * layers * blocks may be.
constexpr int kMaxClusterLayers = 128;

// The threads of a block, as team.cuh lays them out.
struct BlockShape {
  int lanes = 1;
  int teams = 1;
  int layers = 1;

  int threads() const { return lanes * teams * layers; }
};

struct LaunchShape {
  int64_t blocks = 1;
  BlockShape block;
  int shared_bytes = 0;
  int cluster_blocks = 1;
};

}  // namespace trt_fuse

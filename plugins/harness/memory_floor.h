// The yardstick of the benchmarks: a kernel that moves an op's bytes and computes nothing.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace trt_fuse {

struct Traffic {
  void const* source;  // both are aligned to 16 bytes, and padded to a multiple of that
  void* destination;
  int64_t read_bytes;
  int64_t written_bytes;
};

// No one launch shape is fastest at every size, so the floor is the best of these.
int memory_floor_variants();

void launch_memory_floor(Traffic const& traffic, int variant, cudaStream_t stream);

}  // namespace trt_fuse

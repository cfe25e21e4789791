#include "harness/memory_floor.h"

#include <algorithm>
#include <array>

#include "device/arch.cuh"
#include "device/launch.cuh"

namespace trt_fuse {
namespace {

struct Share {
  uint4 const* source;
  uint4* destination;
  int64_t reads;  // in vectors
  int64_t writes;
  int writes_per_block;
};

// Each thread has kBatch loads in flight, and what it writes depends on them all.
template <int kBatch>
__global__ void move_bytes(Share const share) {
  int64_t const first_read = int64_t{blockIdx.x} * blockDim.y * kBatch + threadIdx.y;
  uint4 loaded[kBatch]{};
  await_previous_kernel();
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    int64_t const vector = first_read + i * blockDim.y;
    if (vector < share.reads) loaded[i] = share.source[vector];
  }
  uint4 folded{};
#pragma unroll
  for (uint4 const& v : loaded) {
    folded = {folded.x ^ v.x, folded.y ^ v.y, folded.z ^ v.z, folded.w ^ v.w};
  }

  int64_t const first_write = int64_t{blockIdx.x} * share.writes_per_block;
  int const writes = min(int64_t{share.writes_per_block}, share.writes - first_write);
  for (int i = threadIdx.y; i < writes; i += blockDim.y)
    share.destination[first_write + i] = folded;
  // Keeps the compiler from dropping the loads of threads that write nothing.
  if (folded.x == 1 && folded.y == 2 && folded.z == 3 && folded.w == 4) *share.destination = folded;
}

struct Variant {
  void (*kernel)(Share);
  int batch;
  int threads;
};

std::array const kVariants{
    Variant{move_bytes<1>, 1, 128}, Variant{move_bytes<1>, 1, 512}, Variant{move_bytes<2>, 2, 256},
    Variant{move_bytes<4>, 4, 128}, Variant{move_bytes<4>, 4, 512}, Variant{move_bytes<8>, 8, 256},
};

}  // namespace

int memory_floor_variants() { return kVariants.size(); }

void launch_memory_floor(Traffic const& traffic, int index, cudaStream_t stream) {
  Variant const& variant = kVariants.at(index);
  int64_t const reads = ceil_div(traffic.read_bytes, kVectorBytes);
  int64_t const writes = ceil_div(traffic.written_bytes, kVectorBytes);
  int64_t const blocks = std::max<int64_t>(ceil_div(reads, variant.batch * variant.threads), 1);
  // Whole cache lines, so that no two blocks write the same one.
  int const writes_per_block = round_up(ceil_div(writes, blocks), 8);
  launch(variant.kernel, {blocks, {.teams = variant.threads}}, stream,
         {static_cast<uint4 const*>(traffic.source), static_cast<uint4*>(traffic.destination),
          reads, writes, writes_per_block});
}

}  // namespace trt_fuse

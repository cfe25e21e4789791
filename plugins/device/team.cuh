// Reductions over a team of threads, a cluster and a block.
//
// A team is the threads that share threadIdx.y: blockDim.x neighbouring lanes, a power of two up
// to a warp, in each of blockDim.z layers. So one kernel serves every team size, from one thread to
// a whole block. A block is always whole warps.
//
// A reduced value is a struct of 32-bit words, with merge(other), that starts out empty. The order
// of merges is fixed, so results are the same from run to run.
#pragma once

#include "device/arch.cuh"
#include "device/launch_shape.h"
#include "device/vector.cuh"

namespace trt_fuse {

__device__ inline int team_rank() { return threadIdx.x + blockDim.x * threadIdx.z; }
__device__ inline int team_size() { return blockDim.x * blockDim.z; }
__device__ inline int block_size() { return blockDim.x * blockDim.y * blockDim.z; }
__device__ inline int block_rank() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}

template <int N>
struct Sums {
  Floats<N> terms{};

  __device__ void merge(Sums const& other) { terms = terms + other.terms; }
};

// Shared memory can't hold a type that has default values, so it holds the words.
template <class Value>
struct alignas(Word<sizeof(Value)>) WordsOf {
  uint32_t items[sizeof(Value) / sizeof(uint32_t)];
};

// A value type may overload this with something faster.
template <class Value>
__device__ Value reduce_lanes(Value value, int lanes) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
    auto words = bit_cast<WordsOf<Value>>(value);
#pragma unroll
    for (uint32_t& word : words.items) word = __shfl_xor_sync(~0u, word, distance);
    value.merge(bit_cast<Value>(words));
  }
  return value;
}

// The lanes of a team share out the partials, and each gets the total.
template <class Value>
__device__ Value reduce_partials(WordsOf<Value> const* partials, int count) {
  int const lanes = min(blockDim.x, 1u << (31 - __clz(count)));
  int index = threadIdx.x & (lanes - 1);
  Value total = bit_cast<Value>(partials[index]);
#pragma unroll 1
  while ((index += lanes) < count) total.merge(bit_cast<Value>(partials[index]));
  return reduce_lanes(total, lanes);
}

// Every thread of the block must call it. Each gets its team's result.
template <class Value>
__device__ Value reduce_team(Value value) {
  value = reduce_lanes(value, blockDim.x);
  if (blockDim.z == 1) return value;

  __shared__ WordsOf<Value> partials[kMaxTeamLayers];
  WordsOf<Value>* const ours = partials + threadIdx.y * blockDim.z;
  if (threadIdx.x == 0) ours[threadIdx.z] = bit_cast<WordsOf<Value>>(value);
  __syncthreads();
  value = reduce_partials<Value>(ours, blockDim.z);
  __syncthreads();  // the next call overwrites the partials
  return value;
}

// Each team of each block posts `count` values, and every block's copy of that team gets their
// total. Every thread must make one at the start of the kernel, and it serves only once.
template <class Value, int kCapacity>
struct ClusterMailbox {
  __device__ static void open(int count) {
    Cluster::open_mailbox(&shared().mailbox, Cluster::size() * blockDim.y * count * sizeof(Value));
  }

  // The `senders` threads that hold value number `index` share out its deliveries.
  __device__ static Value reduce(Value const& value, int index, int count, int sender,
                                 int senders) {
    WordsOf<Value>* const ours = shared().partials + threadIdx.y * Cluster::size() * count;
    uint32_t* const slot = ours[Cluster::rank() * count + index].items;
    auto const words = bit_cast<WordsOf<Value>>(value);
#pragma unroll 1
    for (int block = sender; block < Cluster::size(); block += senders) {
#pragma unroll
      for (int i = 0; i < sizeof(Value) / sizeof(uint32_t); ++i) {
        Cluster::deliver(block, &shared().mailbox, slot + i, words.items[i]);
      }
    }
    Cluster::await_deliveries(&shared().mailbox);
    return reduce_partials<Value>(ours, Cluster::size() * count);
  }

 private:
  struct Shared {
    WordsOf<Value> partials[kCapacity];
    uint64_t mailbox;
  };

  __device__ static Shared& shared() {
    __shared__ Shared storage;
    return storage;
  }
};

// Merges each team's result with those of the same team in the cluster's other blocks.
template <class Value, bool kMayBeClustered = true>
struct ClusterReduction {
  using Mailbox = ClusterMailbox<Value, kMaxClusterTeams>;

  __device__ ClusterReduction() {
    if (kMayBeClustered && Cluster::size() > 1) Mailbox::open(1);
  }

  __device__ Value operator()(Value const& value) const {
    if (!kMayBeClustered || Cluster::size() == 1) return value;
    return Mailbox::reduce(value, 0, 1, team_rank(), team_size());
  }
};

// The same from each thread's own value. Layers post theirs directly, which saves a round.
template <class Value>
struct LayeredClusterReduction {
  using Mailbox = ClusterMailbox<Value, kMaxClusterLayers>;

  __device__ LayeredClusterReduction() {
    if (Cluster::size() > 1) Mailbox::open(blockDim.z);
  }

  __device__ Value operator()(Value const& value) const {
    if (Cluster::size() == 1) return reduce_team(value);
    return Mailbox::reduce(reduce_lanes(value, blockDim.x), threadIdx.z, blockDim.z, threadIdx.x,
                           blockDim.x);
  }
};

// Every thread must call it, once in a kernel. Only the first warp gets the result.
template <class Value>
__device__ Value reduce_block(Value value) {
  __shared__ WordsOf<Value> partials[kWarpSize];
  int const rank = block_rank();
  value = reduce_lanes(value, kWarpSize);
  if (rank % kWarpSize == 0) partials[rank / kWarpSize] = bit_cast<WordsOf<Value>>(value);
  __syncthreads();
  if (rank >= kWarpSize) return value;
  bool const has_partial = rank < block_size() / kWarpSize;
  return reduce_lanes(has_partial ? bit_cast<Value>(partials[rank]) : Value{}, kWarpSize);
}

}  // namespace trt_fuse

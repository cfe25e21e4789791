// Every instruction newer than sm_75 is here, each beside its older path.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 750
#error "The plugins need sm_75 or newer: remove older entries from CMAKE_CUDA_ARCHITECTURES."
#endif

namespace trt_fuse {

constexpr int kOldestArch = 75;

// Every kernel calls this before it touches global memory. On sm_90, launch() lets a kernel be
// scheduled while the one before it still runs, and this is where it waits for that one's results.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The same, but not until `first_address` is known. Left alone, the compiler waits first and does
// the index arithmetic afterwards, when it could have been hidden. The address must not be null.
__device__ inline void await_previous_kernel(void const* first_address) {
  if (first_address) await_previous_kernel();
}

__device__ inline uint32_t shared_address(void const* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Starts a 16-byte copy that needs no register, so a thread can have any number in flight.
__device__ inline void start_vector_copy(void* shared, void const* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
#else
  *static_cast<uint4*>(shared) = *static_cast<uint4 const*>(global);
#endif
}

// Makes the copies of the whole block visible to all of its threads.
__device__ inline void await_block_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

// The largest value in a whole warp. None may be NaN.
__device__ inline float warp_max(float value) {
#if __CUDA_ARCH__ >= 800
  auto const flip_negative = [](int bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); };
  return __int_as_float(
      flip_negative(__reduce_max_sync(~0u, flip_negative(__float_as_int(value)))));
#else
  for (int distance = 1; distance < 32; distance *= 2) {
    value = fmaxf(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
#endif
}

// Blocks that can write to each other's shared memory. Before sm_90 a block is a cluster of one.
//
// They meet at a mailbox, which counts the bytes delivered. A cluster-wide barrier would do, but
// it also flushes the block's writes to global memory, which takes about a microsecond.
struct Cluster {
#if __CUDA_ARCH__ >= 900
  __device__ static int size() { return __clusterSizeInBlocks(); }
  __device__ static int rank() { return __clusterRelativeBlockRank(); }
  __device__ static int index() { return blockIdx.x >> (31 - __clz(size())); }

  // Every thread of the cluster must call it, before any delivery.
  __device__ static void open_mailbox(uint64_t* mailbox, int expected_bytes) {
    if (threadIdx.x + threadIdx.y + threadIdx.z == 0) {
      asm volatile(
          "mbarrier.init.shared.b64 [%0], 1;"
          "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
          "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(mailbox)),
          "r"(expected_bytes)
          : "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }

  // Stores a word at the place in another block that `slot` has in this one.
  __device__ static void deliver(int block, uint64_t* mailbox, uint32_t* slot, uint32_t word) {
    asm volatile(
        "{ .reg .b32 slot, mailbox;"
        "mapa.shared::cluster.u32 slot, %0, %2;"
        "mapa.shared::cluster.u32 mailbox, %1, %2;"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [slot], %3, [mailbox]; }" ::"r"(
            shared_address(slot)),
        "r"(shared_address(mailbox)), "r"(block), "r"(word)
        : "memory");
  }

  __device__ static void await_deliveries(uint64_t* mailbox) {
    for (int full = 0; !full;) {
      asm volatile(
          "{ .reg .pred full; mbarrier.try_wait.parity.shared.b64 full, [%1], 0;"
          "selp.b32 %0, 1, 0, full; }"
          : "=r"(full)
          : "r"(shared_address(mailbox))
          : "memory");
    }
  }
#else
  __device__ static int size() { return 1; }
  __device__ static int rank() { return 0; }
  __device__ static int index() { return blockIdx.x; }
  __device__ static void open_mailbox(uint64_t*, int) {}
  __device__ static void deliver(int, uint64_t*, uint32_t*, uint32_t) {}
  __device__ static void await_deliveries(uint64_t*) {}
#endif
};

}  // namespace trt_fuse

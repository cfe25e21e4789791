// The main loop for sm_90a. A block stays on its multiprocessor and takes tile after tile. One
// thread keeps a ring of stages filled by TMA, running on into the next tile during an epilogue,
// while one or two warpgroups each multiply 64 rows with wgmma.
//
// The blocks of a cluster either lie one above the other, and each loads its share of b for all, or
// they split the depth of a single tile, and add up their sums through shared memory.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "device/arch.cuh"
#include "device/launch.cuh"
#include "gemm/fragment.cuh"
#include "gemm/tensor_map.h"
#include "gemm/wgmma.cuh"

namespace trt_fuse::hopper {

constexpr int kSliceBytes = kSliceDepth * sizeof(uint16_t);  // of one row
constexpr int kMultiplyingWarps = kTileRows / kFragmentRows;
constexpr int kRingBytes = 192 * 1024;
constexpr int kMostStages = 16;

// Shared memory starts with two buffers for each warp's epilogue.
struct alignas(kSwizzleBytes) Staging {
  uint16_t buffers[kMultiplyingWarps][2][kFragmentRows * kBoxColumns];

  __device__ static Staging& get() {
    extern __shared__ char bytes[];
    return *reinterpret_cast<Staging*>(bytes + -shared_address(bytes) % kSwizzleBytes);
  }
};

// TMA fills a stage's part of b in boxes: the two halves of the tile if b is transposed, and
// otherwise as wide as the swizzle allows.
template <int kColumns, bool kTransposed>
struct Ring {
  static constexpr int kBoxWidth = kTransposed ? kColumns / 2 : box_width(kColumns);
  static constexpr int kBoxes = kColumns / kBoxWidth;
  static constexpr int kBoxBytes = kBoxWidth * kSliceBytes;
  static constexpr int kStageBytesOfB = kBoxes * kBoxBytes;

  // A stage holds b and then a. Small tiles get more stages, to keep enough bytes in flight.
  char bytes[kRingBytes];
  cutlass::arch::ClusterTransactionBarrier filled[kMostStages];
  cutlass::arch::ClusterBarrier emptied[kMostStages];
  cutlass::arch::ClusterTransactionBarrier parts_arrived[kMultiplyingWarps];

  __device__ static Ring& get() { return *reinterpret_cast<Ring*>(&Staging::get() + 1); }
};

// A place in the ring. A barrier tells one lap from the next by its parity.
struct Cursor {
  int stage = 0;
  int parity = 0;

  __device__ void advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }
};

// TMA is slow to fill in zeros beyond a matrix's edge. So the last rows of a have a box of their
// own, and a box of b that is wholly outside loads other columns. No epilogue uses those sums.
struct Operands {
  CUtensorMap a, last_of_a, b, gate;
  TileOrder order;
  Tiling tiling;
  int slices;
  int rows;
  int columns;
  int stage_bytes;
  int stages;

  __device__ bool splits_depth() const { return tiling.depth_parts > 1; }
  __device__ int tile_warps() const { return tiling.rows / kFragmentRows; }
  __device__ int tile_step() const { return cute::cluster_grid_dims().x; }

  // The first slice of this block's part of the depth or, with `next`, of the following part.
  __device__ int part_start(bool next) const {
    int const part = (splits_depth() ? Cluster::rank() : 0) + next;
    return slices * part >> (31 - __clz(tiling.depth_parts));
  }

  __device__ TilePlace place(int tile) const {
    TilePlace place = order.place(tile);
    if (!splits_depth()) place.row += Cluster::rank() * tiling.rows;
    return place;
  }
};

template <bool kTransposed, bool kGated, class Ring>
__device__ void load_tiles(Operands const& operands, Ring& ring) {
  constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  int const blocks = operands.tiling.stacked_blocks;
  int const first_slice = operands.part_start(false), end_slice = operands.part_start(true);
  // Start at parity 1, so that the first wait returns at once.
  Cursor cursor{.parity = 1};
#pragma unroll 1
  for (int tile = Cluster::index(); tile < operands.order.count; tile += operands.tile_step()) {
    TilePlace const place = operands.place(tile);
    int const rows = min(operands.rows - place.row, operands.tiling.rows);
    CUtensorMap const* const a = rows < operands.tiling.rows ? &operands.last_of_a : &operands.a;
#pragma unroll 1
    for (int slice = first_slice; slice < end_slice; ++slice, cursor.advance(operands.stages)) {
      int const k = slice * kSliceDepth, stage = cursor.stage;
      ring.emptied[stage].wait(cursor.parity);
      ring.filled[stage].arrive_and_expect_tx(Ring::kStageBytesOfB + rows * kSliceBytes);
      auto* const filled = reinterpret_cast<uint64_t*>(&ring.filled[stage]);
      char* const b = ring.bytes + stage * operands.stage_bytes;
      cute::SM90_TMA_LOAD_3D::copy(a, filled, kHint, b + Ring::kStageBytesOfB, k, place.row,
                                   place.batch);
#pragma unroll
      for (int box = 0; box < Ring::kBoxes; ++box) {
        bool const is_gate = kGated && box >= Ring::kBoxes / 2;
        CUtensorMap const* const map = is_gate ? &operands.gate : &operands.b;
        int column = place.column + (box - is_gate * Ring::kBoxes / 2) * Ring::kBoxWidth;
        if (column >= operands.columns) column = 0;
        int const inner = kTransposed ? k : column, outer = kTransposed ? column : k;
        void* const target = b + box * Ring::kBoxBytes;
        if (blocks == 1) {
          cute::SM90_TMA_LOAD_3D::copy(map, filled, kHint, target, inner, outer, place.batch);
        } else if ((box & (blocks - 1)) == Cluster::rank()) {
          cute::SM90_TMA_LOAD_MULTICAST_3D::copy(map, filled, (1 << blocks) - 1, kHint, target,
                                                 inner, outer, place.batch);
        }
      }
    }
  }
}

// Unlike cluster_sync(), this doesn't wait a microsecond for earlier writes to global memory.
__device__ inline void meet_cluster() {
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

// Adds up a warp's sums over the cluster, in a fixed order. The blocks take turns at owning a
// warp's rows, and the others send theirs into the owner's ring. Returns whether this block owns
// them.
template <int kColumns, class Ring>
__device__ bool add_depth_parts(Fragment<kColumns>& sums, Ring& ring, int warp, bool has_rows) {
  constexpr int kVectors = Fragment<kColumns>::kPairs;
  int const parts = Cluster::size(), owner = warp & (parts - 1);
  // Where the part from block `owner ^ step` goes.
  auto const inbox = [&](int step) {
    return reinterpret_cast<Packed<float>*>(&ring) + (warp ^ step) * kVectors * kWarpSize + lane();
  };
  auto& vectors = reinterpret_cast<Floats<4>(&)[kVectors]>(sums.values);
  auto& arrived = ring.parts_arrived[warp];

  meet_cluster();  // no warp reads a ring any more
  if (!has_rows) return false;
  if (int const step = owner ^ Cluster::rank()) {
    uint32_t const target = cute::set_block_rank(shared_address(inbox(step)), owner);
    uint32_t const barrier = cute::set_block_rank(shared_address(&arrived), owner);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, "
          "[%1];" ::"r"(target + i * kWarpSize * kVectorBytes),
          "r"(barrier), "f"(vectors[i][0]), "f"(vectors[i][1]), "f"(vectors[i][2]),
          "f"(vectors[i][3])
          : "memory");
    }
    return false;
  }
  if (lane() == 0) arrived.arrive_and_expect_tx((parts - 1) * kWarpSize * sizeof(sums));
  arrived.wait(0);
  asm volatile("" ::: "memory");
#pragma unroll 1
  for (int step = 1; step < parts; ++step) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      vectors[i] = vectors[i] + Packed<float>(inbox(step)[i * kWarpSize]).floats();
    }
  }
  return true;
}

template <class T, bool kTransposed, int kColumns, class Epilogue>
__device__ void multiply_tiles(Operands const& operands, Epilogue const& epilogue,
                               Ring<kColumns, kTransposed>& ring, int warp) {
  Fragment<kColumns> sums;
  int const slices = operands.part_start(true) - operands.part_start(false);
  // A lane tells each block that loads a part of the stage.
  int const loader = Cluster::rank() ^ lane();
  auto const release = [&](int stage) {
    ring.emptied[stage].arrive(loader, lane() < operands.tiling.stacked_blocks);
  };

  Cursor cursor;
#pragma unroll 1
  for (int tile = Cluster::index(); tile < operands.order.count; tile += operands.tile_step()) {
    TilePlace place = operands.place(tile);
    place.row += warp * kFragmentRows;
    auto const prepared = epilogue.before(place);

    int previous = 0;
    fence_registers(sums);
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice, cursor.advance(operands.stages)) {
      ring.filled[cursor.stage].wait(cursor.parity);
      char const* const b = ring.bytes + cursor.stage * operands.stage_bytes;
      char const* const a = b + ring.kStageBytesOfB + warp / 4 * kWarpgroupRows * kSliceBytes;
      start_multiply<T, kTransposed>(sums, a, b, slice > 0);
      cute::warpgroup_wait<1>();  // this slice stays in flight, so the tensor cores never idle
      if (slice > 0) release(previous);
      previous = cursor.stage;
    }
    cute::warpgroup_wait<0>();
    fence_registers(sums);
    release(previous);

    bool finishes = place.row < operands.rows;
    if (operands.splits_depth()) finishes = add_depth_parts(sums, ring, warp, finishes);
    if (finishes) epilogue.finish(sums, place, prepared);
  }
}

template <class T, bool kTransposed, int kColumns, class Epilogue>
__global__ void __launch_bounds__(kHopperThreads, 1)
    multiply(__grid_constant__ Operands const operands, __grid_constant__ Epilogue const epilogue) {
  auto& ring = Ring<kColumns, kTransposed>::get();
  int const warp = __shfl_sync(~0u, threadIdx.y / kWarpSize, 0);  // now known to be uniform
  bool const loads = warp == kMultiplyingWarps;
  if (loads && cute::elect_one_sync()) {
    if (operands.rows >= operands.tiling.rows) cute::prefetch_tma_descriptor(&operands.a);
    bool const ragged = operands.rows & (operands.tiling.rows - 1);
    if (ragged) cute::prefetch_tma_descriptor(&operands.last_of_a);
    cute::prefetch_tma_descriptor(&operands.b);
    if (Epilogue::kGated) cute::prefetch_tma_descriptor(&operands.gate);
  }
  // The warps share out the barriers. The lanes of one warp would take turns, for a microsecond.
  if (warp < kMultiplyingWarps && cute::elect_one_sync()) {
    for (int stage = 0; stage < kMostStages; stage += kMultiplyingWarps) {
      ring.filled[stage + warp].init(1);
      ring.emptied[stage + warp].init(operands.tile_warps() * operands.tiling.stacked_blocks);
    }
    ring.parts_arrived[warp].init(1);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_arrive_relaxed();
  __syncthreads();
  cute::cluster_wait();
  await_previous_kernel();

  if (warp < kMultiplyingWarps) {
    cutlass::arch::warpgroup_reg_alloc<232>();
    if (warp < operands.tile_warps())
      multiply_tiles<T, kTransposed>(operands, epilogue, ring, warp);
    cute::tma_store_wait<0>();  // an epilogue's stores read this block's shared memory
  } else {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    // With any other test for one thread, the compiler wraps each TMA instruction in a loop.
    if (loads && cute::elect_one_sync()) load_tiles<kTransposed, Epilogue::kGated>(operands, ring);
    __syncwarp();
  }
  // The warps that don't multiply must still join the barrier in add_depth_parts().
  if (operands.splits_depth() && warp >= operands.tile_warps()) meet_cluster();
  // No block may leave while another can still signal its barriers.
  if (Cluster::size() > 1) meet_cluster();
}

template <class T, bool kTransposed, int kColumns, class Epilogue>
void launch_product(Product const& product, ProductPlan const& plan, Epilogue const& epilogue,
                    cudaStream_t stream) {
  using Ring = Ring<kColumns, kTransposed>;
  auto const map_of_b = [&](void const* b) {
    return tensor_map(product.matrix_b(b), product.batches,
                      kTransposed ? Ring::kBoxWidth : kSliceDepth,
                      kTransposed ? kSliceDepth : Ring::kBoxWidth);
  };
  auto const map_of_a = [&](int rows) {
    return rows ? tensor_map(product.matrix_a(), product.batches, rows, kSliceDepth)
                : CUtensorMap{};
  };
  // A thin product's stages have only its own rows, though wgmma reads on past them.
  int const a_rows = std::min(plan.tiling.rows, round_up(product.rows, 8));
  int const stage_bytes = Ring::kStageBytesOfB + a_rows * kSliceBytes;
  Operands const operands{
      .a = map_of_a(plan.tiling.rows),
      .last_of_a = map_of_a(product.rows % plan.tiling.rows),
      .b = map_of_b(product.b),
      .gate = Epilogue::kGated ? map_of_b(product.gate) : CUtensorMap{},
      .order = plan.order,
      .tiling = plan.tiling,
      .slices = ceil_div(product.depth, kSliceDepth),
      .rows = product.rows,
      .columns = product.columns,
      .stage_bytes = stage_bytes,
      .stages = std::min((kRingBytes - (plan.tiling.rows - a_rows) * kSliceBytes) / stage_bytes,
                         kMostStages),
  };
  LaunchShape shape = plan.shape;
  shape.shared_bytes = kSwizzleBytes + sizeof(Staging) + sizeof(Ring);
  launch(multiply<T, kTransposed, kColumns, Epilogue>, shape, stream, operands, epilogue);
}

// Calls visit(T{}) for FP16 or BF16.
template <class Visitor>
void with_16_bit_type(ElementType type, Visitor visit) {
  return type == ElementType::kFloat16 ? visit(__half{}) : visit(__nv_bfloat16{});
}

}  // namespace trt_fuse::hopper

// The main loop for sm_90a: INT8 QK and FP8 PV with wgmma.
//
// A block stays on its multiprocessor and takes query tile after query tile. One thread keeps a
// ring of key tiles filled by TMA, loading half of each for both blocks of the cluster. Two
// warpgroups take 64 queries each. A warpgroup starts one tile's scores and the previous tile's PV
// together, so its softmax overlaps its own PV and the other's products. The two fall out of step
// by themselves: barriers to make them take turns gained nothing.
#include "device/launch.cuh"
#include "gemm/hopper.cuh"
#include "ops/attention_8bit/running_output.cuh"

namespace trt_fuse::attention {
namespace {

using cute::SM90::GMMA::ScaleOut;
using hopper::Cursor;

constexpr int kAttendingWarps = kTileTokens / kFragmentRows;
constexpr int kThreads = (kAttendingWarps + 4) * kWarpSize;
constexpr int kStepDepth = 32;  // of an 8-bit wgmma

template <int kSize>
constexpr TileLayout kLayout{kSize, 1};

// kBlocks of a cluster hold the same tiles. They share the loads of the first kCommon vectors,
// which only wgmma reads. Each loads the rest, which its threads read, for itself.
template <int kVectors, int kStages, int kBlocks = 1, int kCommon = 0>
struct TileRing {
  alignas(128) uint4 tiles[kStages][kVectors];
  cutlass::arch::ClusterTransactionBarrier filled[kStages];
  cutlass::arch::ClusterBarrier emptied[kStages];

  __device__ void init() {
    for (int stage = 0; stage < kStages; ++stage) {
      filled[stage].init(1);
      emptied[stage].init(kAttendingWarps * (kWarpSize + kBlocks - 1));
    }
  }

  __device__ void fill(Cursor& cursor, uint4 const* source) {
    constexpr int kPart = kCommon / kBlocks;
    auto& barrier = filled[cursor.stage];
    emptied[cursor.stage].wait(cursor.parity);
    barrier.arrive_and_expect_tx(sizeof(tiles[0]));
    cute::SM90_BULK_COPY_G2S::copy(source + kCommon, reinterpret_cast<uint64_t*>(&barrier),
                                   tiles[cursor.stage] + kCommon,
                                   (kVectors - kCommon) * kVectorBytes);
    if constexpr (kBlocks > 1) {
      int const start = Cluster::rank() * kPart;
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
          "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(tiles[cursor.stage] + start)),
          "l"(source + start), "n"(kPart * kVectorBytes), "r"(shared_address(&barrier)),
          "h"(uint16_t{(1 << kBlocks) - 1})
          : "memory");
    }
    cursor.advance(kStages);
  }

  // Waits for the next tile, and returns its stage.
  __device__ int take(Cursor& cursor) {
    int const stage = cursor.stage;
    filled[stage].wait(cursor.parity);
    asm volatile("" ::: "memory");
    cursor.advance(kStages);
    return stage;
  }

  // Tells each block that loads a part of the stage that this warp has finished with it. Every lane
  // tells its own block: racecheck doesn't accept one lane's word for what the others have read.
  __device__ void release(int stage) {
    emptied[stage].arrive();
    if constexpr (kBlocks > 1) {
      emptied[stage].arrive(Cluster::rank() ^ lane(), lane() > 0 && lane() < kBlocks);
    }
  }
};

template <int kSize>
struct Shared {
  TileRing<kLayout<kSize>.query_tile(), 2> queries;
  TileRing<kLayout<kSize>.key_tile(), 5, kClusterBlocks, kLayout<kSize>.key_scales()> keys;
};

// Tells wgmma of an array [chunk][row] of vectors.
__device__ uint64_t descriptor(uint4 const* matrix, int rows) {
  return uint64_t{8} << 32 | uint64_t(rows) << 16 | (shared_address(matrix) & 0x3FFFF) / 16;
}

template <class Register, int kCount>
__device__ void fence_registers(Register (&registers)[kCount]) {
#pragma unroll
  for (Register& value : registers) cute::warpgroup_fence_operand(value);
}

// A warp's 16 queries against one key tile at a time.
template <int kSize>
class Attender {
  static constexpr int kValueRows = kLayout<kSize>.value_rows();

 public:
  RunningOutput<kSize> output;

  __device__ Attender(uint4 const* query_tile, int warp)
      : queries_(descriptor(query_tile + warp / 4 * kWarpgroupRows, kTileTokens)) {
    auto const* const scales = as<float>(query_tile + kLayout<kSize>.int8_matrix());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      query_scales_[half] = scales[warp * kFragmentRows + output.sums.row(half)];
    }
  }

  __device__ void start_scores(uint4 const* key_tile) {
    uint64_t const keys = descriptor(key_tile, kTileTokens);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSize / kStepDepth; ++step) {
      int const offset = 2 * step * kTileTokens;
      [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
        cute::SM90::GMMA::MMA_64x128x32_S32S8S8_SS_TN::fma(queries_ + offset, keys + offset,
                                                           scores_[kIndex]...,
                                                           step ? ScaleOut::One : ScaleOut::Zero);
      }(std::make_index_sequence<kTileTokens / 2>{});
    }
    cute::warpgroup_commit_batch();
  }

  // Turns the scores into the bit patterns of their FP8 probabilities.
  __device__ void exponentiate(uint4 const* key_tile) {
    constexpr int kBestPattern = 126;  // 448
    KeyScales const scales = *as<KeyScales>(key_tile + kLayout<kSize>.key_scales());
    next_.value_scale = scales.value;
    fence_registers(scores_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int const best = best_score(scores_, half);
      float const unit = query_scales_[half] * scales.key;
      next_.tops[half] = fmaf(best, unit, scales.bias);
#pragma unroll
      for (int i = 0; i < kTileTokens / 4; ++i) {
        uint32_t& score = scores_[i / 2 * 4 + 2 * half + i % 2];
        score = scale_pattern(best - score, -8 * unit, kBestPattern);
      }
    }
    fence_registers(scores_);
  }

  // The last product must have finished with the probabilities, and been accumulated.
  __device__ void pack_probabilities() {
    current_ = next_;
#pragma unroll
    for (int i = 0; i < kTileTokens / 8; ++i) {
      uint32_t const* const first = scores_ + i / 2 * 8 + i % 2 * 2;  // see fp8_key()
      asm("{ .reg .b32 high; cvt.pack.sat.u8.s32.b32 high, %4, %3, 0;"
          "cvt.pack.sat.u8.s32.b32 %0, %2, %1, high; }"
          : "=r"(probabilities_[i])
          : "r"(first[0]), "r"(first[1]), "r"(first[4]), "r"(first[5]));
    }
    fence_registers(probabilities_);
  }

  __device__ void start_product(uint4 const* key_tile) {
    using Shape = cute::Shape<cute::_64, cute::Int<kValueRows>, cute::Int<kStepDepth>>;
    using Fp8 = cute::float_e4m3_t;
    using Instruction = decltype(cute::SM90::GMMA::rs_op_selector<Fp8, Fp8, float, Shape>());
    uint64_t const values = descriptor(key_tile + kLayout<kSize>.values(), kValueRows);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kTileTokens / kStepDepth; ++step) {
      uint32_t const* const a = probabilities_ + 4 * step;
      [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
        Instruction::fma(a[0], a[1], a[2], a[3], values + 2 * step * kValueRows,
                         product_.values[kIndex]..., step ? ScaleOut::One : ScaleOut::Zero);
      }(std::make_index_sequence<kValueRows / 2>{});
    }
    cute::warpgroup_commit_batch();
  }

  __device__ void accumulate() {
    fence_registers(product_.values);
    Floats<2> const weights = output.weigh(current_.tops);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float const weight = weights[half] * current_.value_scale;
      output.denominators[half] += weights[half] * product_.at(half, kSize / 8, 0);
#pragma unroll
      for (int i = 0; i < kSize / 4; ++i) {
        output.sums.at(half, i / 2, i % 2) += weight * product_.at(half, i / 2, i % 2);
      }
    }
    fence_registers(output.sums.values);
  }

 private:
  struct Weighting {
    Floats<2> tops;
    float value_scale;
  };

  uint64_t queries_;
  Floats<2> query_scales_;
  uint32_t scores_[kTileTokens / 2];
  uint32_t probabilities_[kTileTokens / 8];
  Fragment<kValueRows> product_;
  Weighting current_, next_;  // of the probabilities, and of the scores
};

template <int kSize>
__device__ void load_tiles(Tiles const& tiles, Shared<kSize>& shared) {
  // Start at parity 1, so that the first waits return at once.
  Cursor queries{.parity = 1};
  Cursor keys{.parity = 1};
#pragma unroll 1
  for (int tile = blockIdx.x; tile < tiles.all_query_tiles(); tile += gridDim.x) {
    shared.queries.fill(queries, tiles.query_tile(tile));
    uint4 const* source = tiles.keys_of(tile);
#pragma unroll 1
    for (int i = 0; i < tiles.key_tiles; ++i, source += kLayout<kSize>.key_tile()) {
      shared.keys.fill(keys, source);
    }
  }
}

template <int kSize>
__device__ void attend_tiles(Tiles const& tiles, Output const& output, Shared<kSize>& shared,
                             int warp) {
  Cursor queries;
  Cursor keys;
  auto& ring = shared.keys;
#pragma unroll 1
  for (int tile = blockIdx.x; tile < tiles.all_query_tiles(); tile += gridDim.x) {
    int const query_stage = shared.queries.take(queries);
    Attender<kSize> attender(shared.queries.tiles[query_stage], warp);

    int stage = ring.take(keys);
    attender.start_scores(ring.tiles[stage]);
    cute::warpgroup_wait<0>();
    attender.exponentiate(ring.tiles[stage]);
    attender.pack_probabilities();
    int next = tiles.key_tiles > 1 ? ring.take(keys) : 0;
#pragma unroll 1
    for (int left = tiles.key_tiles - 1; left > 0; --left) {
      int const previous = std::exchange(stage, next);
      attender.start_scores(ring.tiles[stage]);
      attender.start_product(ring.tiles[previous]);
      cute::warpgroup_wait<1>();
      attender.exponentiate(ring.tiles[stage]);
      // Without a branch here, ptxas would move the wait for PV above the softmax that hides it.
      if (left > 1) next = ring.take(keys);
      cute::warpgroup_wait<0>();
      ring.release(previous);
      attender.accumulate();
      attender.pack_probabilities();
    }
    attender.start_product(ring.tiles[stage]);
    shared.queries.release(query_stage);
    cute::warpgroup_wait<0>();
    ring.release(stage);
    attender.accumulate();
    attender.output.store(output, tiles, tile, warp * kFragmentRows);
  }
}

template <int kSize>
__global__ void __launch_bounds__(kThreads, 1)
    attend_in_fp8(__grid_constant__ Tiles const tiles, __grid_constant__ Output const output) {
  extern __shared__ __align__(128) char bytes[];
  auto& shared = *reinterpret_cast<Shared<kSize>*>(bytes);
  int const warp = __shfl_sync(~0u, threadIdx.y / kWarpSize, 0);  // now known to be uniform
  if (threadIdx.y == 0) {
    shared.queries.init();
    shared.keys.init();
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  hopper::meet_cluster();
  await_previous_kernel();

  if (warp < kAttendingWarps) {
    cutlass::arch::warpgroup_reg_alloc<240>();
    attend_tiles(tiles, output, shared, warp);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    if (warp == kAttendingWarps && cute::elect_one_sync()) load_tiles(tiles, shared);
    __syncwarp();
  }
  hopper::meet_cluster();  // no block may leave while the other can still signal its barriers
}

}  // namespace

void attend_on_hopper(Tiles const& tiles, Output const& output, cudaStream_t stream) {
  int64_t const resident = current_gpu().multiprocessors / kClusterBlocks * kClusterBlocks;
  with_one_of<kPaddedSizes>(tiles.layout.size, [&]<int kSize>() {
    LaunchShape const shape{.blocks = std::min(tiles.all_query_tiles(), resident),
                            .block = {.teams = kThreads},
                            .shared_bytes = sizeof(Shared<kSize>),
                            .cluster_blocks = kClusterBlocks};
    launch(attend_in_fp8<kSize>, shape, stream, tiles, output);
  });
}

}  // namespace trt_fuse::attention

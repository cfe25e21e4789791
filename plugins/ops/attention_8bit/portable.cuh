// The main loop for sm_80 and later: INT8 QK and FP16 PV with mma.sync. Each warp takes 32 queries
// through half a key tile at a time, while the next half loads.
//
// A step's PV is summed in FP16, which GeForce cards do twice as fast as in FP32.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "device/arch.cuh"
#include "device/launch.cuh"
#include "ops/attention_8bit/launch_rule.h"
#include "ops/attention_8bit/running_output.cuh"

namespace trt_fuse::attention::portable {

constexpr int kWarpFragments = 2;
// For each of a block's query tiles.
constexpr int kThreads = kTileTokens / (kWarpFragments * kFragmentRows) * kWarpSize;
constexpr int kStepKeys = kTileTokens / 2;

using Scores = uint32_t[kWarpFragments][kStepKeys / 2];
using Probabilities = uint32_t[kWarpFragments][kStepKeys / 4];

// An array [chunk][row] of vectors in shared memory.
template <int kChunks, int kRows>
struct Operand {
  uint4 at[kChunks][kRows];

  // 16 rows of two chunks, as the first operand of an mma or as the second of two.
  __device__ Array<uint32_t, 4> as_a(int chunk, int row) const {
    return matrices(chunk + lane() / 16, row + lane() % 16);
  }
  __device__ Array<uint32_t, 4> as_b(int chunk, int row) const {
    return matrices(chunk + lane() / 8 % 2, row + lane() / 16 * 8 + lane() % 8);
  }

 private:
  __device__ Array<uint32_t, 4> matrices(int chunk, int row) const {
    Array<uint32_t, 4> words;
    cute::SM75_U32x4_LDSM_N::copy(reinterpret_cast<cute::uint128_t const&>(at[chunk][row]),
                                  words[0], words[1], words[2], words[3]);
    return words;
  }
};

template <int kSize>
using Queries = Operand<kSize / kVectorBytes, kTileTokens>;

template <int kSize>
struct Step {
  static constexpr TileLayout kLayout{kSize, sizeof(__half)};

  Operand<kSize / kVectorBytes, kStepKeys> keys;
  Operand<kStepChunks, kLayout.value_rows()> values;
  KeyScales scales;
  uint4 padding[7];  // as_b() reads past the counting rows, for a result that is dropped
};

// Each thread passes the address of its own first vector. Complete after await_block_copies().
template <class Target>
__device__ void start_copy(Target& target, uint4 const* source) {
  constexpr int kVectors = sizeof(Target) / kVectorBytes;
  int const thread = threadIdx.y % kThreads;
  uint4* first = as<uint4>(&target) + thread;
#pragma unroll
  for (int start = 0; start < kVectors; start += kThreads) {
    if (start + kThreads > kVectors && start + thread >= kVectors) break;
    start_vector_copy(first + start, source + start);
  }
}

template <int kSize>
constexpr int shared_bytes(int query_tiles) {
  return 2 * sizeof(Step<kSize>) + query_tiles * sizeof(Queries<kSize>);
}

// Added by the mma, for nothing, so that every score is a positive integer below 2^23.
constexpr int kScoreBias = 1 << 21;

template <int kSize>
__device__ void compute_scores(Scores& scores, Queries<kSize> const& tile, Step<kSize> const& step,
                               int top) {
#pragma unroll
  for (int i = 0; i < kWarpFragments * kStepKeys / 2; ++i) (&scores[0][0])[i] = kScoreBias;
#pragma unroll
  for (int chunk = 0; chunk < kSize / kVectorBytes; chunk += 2) {
    Array<uint32_t, 4> queries[kWarpFragments];
#pragma unroll
    for (int f = 0; f < kWarpFragments; ++f) {
      queries[f] = tile.as_a(chunk, top + f * kFragmentRows);
    }
#pragma unroll
    for (int key = 0; key < kStepKeys; key += 16) {
      auto const b = step.keys.as_b(chunk, key);
#pragma unroll
      for (int i = 0; i < 2 * kWarpFragments; ++i) {
        auto const& a = queries[i / 2];
        uint32_t* const c = scores[i / 2] + key / 2 + i % 2 * 4;
        cute::SM80_16x8x32_S32S8S8S32_TN::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3],
                                              b[i % 2 * 2], b[i % 2 * 2 + 1], c[0], c[1], c[2],
                                              c[3]);
      }
    }
  }
}

// Turns the scores into FP16 probabilities. Returns the rows' best scores in log2 units, to which
// those are relative.
__device__ inline Floats<2> exponentiate(uint32_t (&probabilities)[kStepKeys / 4],
                                         uint32_t const (&scores)[kStepKeys / 2],
                                         Floats<2> const& query_scales, KeyScales const& scales) {
  constexpr uint32_t kBestPattern = 0x3F00;  // 1.75
  Floats<2> tops;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    int const best = best_score(scores, half);
    float const unit = query_scales[half] * scales.key;
    tops[half] = fmaf(best - kScoreBias, unit, scales.bias);
    // The limit keeps the offset's rounding small. It applies only where rounding Q and K has
    // already changed the scores by far more.
    float const slope = 1024 * fminf(unit, 0.25f);
    uint32_t const offset = scale_pattern(best, -slope, kBestPattern);
#pragma unroll
    for (int pair = 0; pair < kStepKeys / 8; ++pair) {
      uint32_t const* const first = scores + 4 * pair + 2 * half;
      asm("cvt.pack.sat.u16.s32 %0, %2, %1;"
          : "=r"(probabilities[2 * pair + half])
          : "r"(scale_pattern(first[0], slope, offset)),
            "r"(scale_pattern(first[1], slope, offset)));
    }
  }
  return tops;
}

template <int kSize>
__device__ void accumulate(RunningOutput<kSize> (&outputs)[kWarpFragments],
                           Probabilities const& probabilities, Step<kSize> const& step,
                           Floats<2> const (&weights)[kWarpFragments], float value_scale) {
#pragma unroll
  for (int row = 0; row <= kSize; row += 16) {
    bool const counts = row == kSize;
    uint32_t products[2 * kWarpFragments][2]{};
#pragma unroll
    for (int chunk = 0; chunk < kStepKeys / 8; chunk += 2) {
      auto const b = step.values.as_b(chunk, row);
#pragma unroll
      for (int i = 0; i < 2 * kWarpFragments; i += 1 + counts) {
        uint32_t const* const a = probabilities[i / 2] + 2 * chunk;
        uint32_t* const c = products[i];
        cute::SM80_16x8x16_F16F16F16F16_TN::fma(c[0], c[1], a[0], a[1], a[2], a[3], b[i % 2 * 2],
                                                b[i % 2 * 2 + 1], c[0], c[1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kWarpFragments; i += 1 + counts) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float2 const pair = __half22float2(bit_cast<__half2>(products[i][half]));
        float const weight = weights[i / 2][half];
        auto& output = outputs[i / 2];
        if (counts) {
          output.denominators[half] += weight * pair.x;
        } else {
          output.sums.at(half, row / 8 + i % 2, 0) += weight * value_scale * pair.x;
          output.sums.at(half, row / 8 + i % 2, 1) += weight * value_scale * pair.y;
        }
      }
    }
  }
}

#ifdef __CUDA_ARCH__
constexpr int kCodeArch = __CUDA_ARCH__ / 10;
#else
constexpr int kCodeArch = 0;
#endif

// A block takes kTiles query tiles.
template <int kSize, int kTiles>
__global__ void __launch_bounds__(kTiles* kThreads, resident_tiles(kSize, kCodeArch) / kTiles)
    attend_in_fp16(__grid_constant__ Tiles const tiles, __grid_constant__ KeySplit const split,
                   __grid_constant__ Output const output) {
#if __CUDA_ARCH__ >= 800
  constexpr TileLayout kLayout = Step<kSize>::kLayout;
  // Copying after the scores is faster, unless there are too few registers to hold them meanwhile.
  constexpr bool kCopiesFirst = resident_tiles(kSize, kCodeArch) > 2;
  extern __shared__ __align__(kVectorBytes) char bytes[];
  auto* const steps = as<Step<kSize>>(bytes);
  int const group = kTiles > 1 ? threadIdx.y / kThreads : 0;
  int first_tile = blockIdx.x * kTiles, first_key_tile = 0, key_tiles = tiles.key_tiles;
  int const first_partial = first_tile - split.whole_tiles;
  if (first_partial >= 0) {
    auto const [part, index] = split.split_tiles.divide(first_partial);
    first_tile = split.whole_tiles + index;
    first_key_tile = part * split.part_length;
    key_tiles = min(split.part_length, key_tiles - first_key_tile);
  }
  int const tile = first_tile + group;
  auto& queries = as<Queries<kSize>>(steps + 2)[group];
  int const top = threadIdx.y % kThreads / kWarpSize * kWarpFragments * kFragmentRows;
  if (first_tile % tiles.query_tiles * kTileTokens >= output.tokens) return;
  static_assert(sizeof(Step<kSize>) == kLayout.step() * kVectorBytes);
  int const thread = threadIdx.y % kThreads;
  uint4 const* source =
      tiles.keys_of(first_tile) + int64_t{first_key_tile} * kLayout.key_tile() + thread;
  await_previous_kernel();

  start_copy(queries, tiles.query_tile(tile) + thread);
  if (group == 0) start_copy(steps[0], source);
  RunningOutput<kSize> outputs[kWarpFragments];
  Floats<2> query_scales[kWarpFragments];
#pragma unroll
  for (int i = 0; i < 2 * kWarpFragments; ++i) {
    query_scales[i / 2][i % 2] =
        as<float>(tiles.query_tile(tile) + kLayout.int8_matrix())[top + Fragment<kSize>::row(i)];
  }
  await_block_copies();

#pragma unroll 1
  for (int left = 2 * key_tiles; left > 0; --left) {
    int const half = left % 2;
    // The last step has no next one, and loads itself to no effect.
    if (left > 1) source += kLayout.step();
    if (kCopiesFirst && group == 0) start_copy(steps[1 - half], source);
    Scores scores;
    compute_scores(scores, queries, steps[half], top);
    if (!kCopiesFirst && group == 0) start_copy(steps[1 - half], source);

    Probabilities probabilities;
    Floats<2> weights[kWarpFragments];
    KeyScales const scales = steps[half].scales;
#pragma unroll
    for (int f = 0; f < kWarpFragments; ++f) {
      weights[f] = exponentiate(probabilities[f], scores[f], query_scales[f], scales);
    }
#pragma unroll
    for (int f = 0; f < kWarpFragments; ++f) weights[f] = outputs[f].weigh(weights[f]);
    accumulate(outputs, probabilities, steps[half], weights, scales.value);
    await_block_copies();
  }
#pragma unroll
  for (int f = 0; f < kWarpFragments; ++f) {
    int const row = top + f * kFragmentRows;
    first_partial < 0 ? outputs[f].store(output, tiles, tile, row)
                      : outputs[f].save(tiles.partial(first_partial + group), row);
  }
#endif
}

// A warp takes 16 rows of a split tile, and adds up its parts in a fixed order.
template <int kSize>
__global__ void merge_partials(__grid_constant__ Tiles const tiles,
                               __grid_constant__ KeySplit const split,
                               __grid_constant__ Output const output) {
#if __CUDA_ARCH__ >= 800
  int const row = blockIdx.x * kFragmentRows, index = row / kTileTokens, top = row % kTileTokens;
  int const tile = split.whole_tiles + index;
  await_previous_kernel();
  if (tile % tiles.query_tiles * kTileTokens + top >= output.tokens) return;
  RunningOutput<kSize> total;
#pragma unroll 1
  for (int partial = index; partial < split.partials; partial += split.split_tiles.divisor) {
    total.merge(tiles.partial(partial), top);
  }
  total.store(output, tiles, tile, top);
#endif
}

template <int kSize, int kTiles>
void launch_attend(Tiles const& tiles, Output const& output, cudaStream_t stream) {
  KeySplit const split = plan_key_split(tiles, current_gpu());
  LaunchShape const shape{(split.whole_tiles + split.partials) / kTiles,
                          {.teams = kTiles * kThreads},
                          shared_bytes<kSize>(kTiles)};
  launch(attend_in_fp16<kSize, kTiles>, shape, stream, tiles, split, output);
  if (split.partials == 0) return;
  launch(merge_partials<kSize>,
         {split.split_tiles.divisor * kTileTokens / kFragmentRows, {.teams = kWarpSize}}, stream,
         tiles, split, output);
}

}  // namespace trt_fuse::attention::portable

// The main loop for sm_80 and later: INT8 QK and FP16 PV with mma.sync. Each warp takes 32 queries
// through half a key tile at a time. Its V and the next K load during the scores and softmax.
//
// A step's PV is summed in FP16, which GeForce cards do twice as fast as in FP32.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "device/arch.cuh"
#include "ops/attention_8bit/running_output.cuh"

namespace trt_fuse::attention::portable {

constexpr int kWarpFragments = 2;
constexpr int kThreads = kTileTokens / (kWarpFragments * kFragmentRows) * kWarpSize;
constexpr int kStepKeys = kTileTokens / 2;

using Scores = uint32_t[kWarpFragments][kStepKeys / 2];
using Probabilities = uint32_t[kWarpFragments][kStepKeys / 4];

// An array [chunk][row] of vectors in shared memory.
template <int kChunks, int kRows>
struct Operand {
  uint4 at[kChunks][kRows];

  // From the start of an array with `source_rows` rows. Complete after await_block_copies().
  __device__ void start_copy(uint4 const* source, int source_rows = kRows) {
#pragma unroll
    for (int start = 0; start < kChunks * kRows; start += kThreads) {
      unsigned const i = start + threadIdx.y % kThreads;
      if (i >= kChunks * kRows) break;
      start_vector_copy(&at[0][0] + i, source + i + i / kRows * (source_rows - kRows));
    }
  }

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

// Two blocks just fit in the 100 KiB of a GeForce card's multiprocessor.
template <int kSize>
struct Shared {
  // It is first, since as_b() reads past the counting rows, for a result that is dropped.
  Operand<kStepKeys / 8, kSize + kCountingRows> values;
  Operand<kSize / kVectorBytes, kTileTokens> queries;
  Operand<kSize / kVectorBytes, kStepKeys> keys[2];
};

// Added to an integer below 2^22, these bits make it the float 1.5 * 2^23 + that integer. mma adds
// them for nothing, whereas a conversion would share a slow unit with the exponential.
constexpr uint32_t kFloatBias = 0x4B400000;

template <int kSize>
__device__ void compute_scores(Scores& scores, Shared<kSize> const& shared, int buffer, int top) {
#pragma unroll
  for (int i = 0; i < kWarpFragments * kStepKeys / 2; ++i) (&scores[0][0])[i] = kFloatBias;
#pragma unroll
  for (int chunk = 0; chunk < kSize / kVectorBytes; chunk += 2) {
    Array<uint32_t, 4> queries[kWarpFragments];
#pragma unroll
    for (int f = 0; f < kWarpFragments; ++f) {
      queries[f] = shared.queries.as_a(chunk, top + f * kFragmentRows);
    }
#pragma unroll
    for (int key = 0; key < kStepKeys; key += 16) {
      auto const b = shared.keys[buffer].as_b(chunk, key);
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

// Returns the rows' best scores in log2 units, to which the probabilities are relative.
__device__ inline Floats<2> exponentiate(uint32_t (&probabilities)[kStepKeys / 4],
                                         uint32_t const (&scores)[kStepKeys / 2],
                                         Floats<2> const& query_scales, KeyScales const& scales) {
  Floats<2> tops;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float const best = __int_as_float(best_score(scores, half));
    float const unit = query_scales[half] * scales.key;
    // The offset is rounded by up to the slope, which `tops` makes up for. A slope is cut short
    // only where rounding Q and K has already changed the scores by far more.
    float const slope = fminf(unit, 1), offset = __fmul_rn(-best, slope);
    tops[half] =
        fmaf(best - __uint_as_float(kFloatBias), unit, scales.bias) - fmaf(best, slope, offset);
#pragma unroll
    for (int pair = 0; pair < kStepKeys / 8; ++pair) {
      auto const probability = [&](int i) {
        return fast_exp2(fmaf(__uint_as_float(scores[4 * pair + 2 * half + i]), slope, offset));
      };
      probabilities[2 * pair + half] =
          bit_cast<uint32_t>(__floats2half2_rn(probability(0), probability(1)));
    }
  }
  return tops;
}

template <int kSize>
__device__ void accumulate(RunningOutput<kSize> (&outputs)[kWarpFragments],
                           Probabilities const& probabilities, Shared<kSize> const& shared,
                           Floats<2> const (&weights)[kWarpFragments], float value_scale) {
#pragma unroll
  for (int row = 0; row <= kSize; row += 16) {
    bool const counts = row == kSize;
    uint32_t products[2 * kWarpFragments][2]{};
#pragma unroll
    for (int chunk = 0; chunk < kStepKeys / 8; chunk += 2) {
      auto const b = shared.values.as_b(chunk, row);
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

template <int kSize>
__global__ void __launch_bounds__(kThreads, kSize == 64 ? 3 : 2)
    attend_in_fp16(__grid_constant__ Tiles const tiles, __grid_constant__ Output const output) {
#if __CUDA_ARCH__ >= 800
  constexpr TileLayout kLayout{kSize, sizeof(__half)};
  extern __shared__ __align__(kVectorBytes) char bytes[];
  auto& shared = *reinterpret_cast<Shared<kSize>*>(bytes);
  int const top = threadIdx.y / kWarpSize * kWarpFragments * kFragmentRows;
  if (blockIdx.x % tiles.query_tiles * kTileTokens >= output.tokens) return;
  uint4 const* const query_tile = tiles.query_tile(blockIdx.x);
  uint4 const* key_tile = tiles.keys_of(blockIdx.x);
  await_previous_kernel();

  shared.queries.start_copy(query_tile);
  shared.keys[0].start_copy(key_tile, kTileTokens);
  RunningOutput<kSize> outputs[kWarpFragments];
  Floats<2> query_scales[kWarpFragments];
#pragma unroll
  for (int i = 0; i < 2 * kWarpFragments; ++i) {
    query_scales[i / 2][i % 2] =
        as<float>(query_tile + kLayout.int8_matrix())[top + Fragment<kSize>::row(i)];
  }

  await_block_copies();

#pragma unroll 1
  for (int step = 0; step < 2 * tiles.key_tiles; ++step) {
    int const half = step % 2;
    KeyScales const scales = *as<KeyScales>(key_tile + kLayout.key_scales());
    shared.values.start_copy(key_tile + kLayout.int8_matrix() +
                             half * sizeof(shared.values) / kVectorBytes);
    key_tile += half * kLayout.key_tile();
    if (step + 1 < 2 * tiles.key_tiles) {
      shared.keys[1 - half].start_copy(key_tile + (1 - half) * kStepKeys, kTileTokens);
    }
    Scores scores;
    compute_scores(scores, shared, half, top);
    Probabilities probabilities;
    Floats<2> weights[kWarpFragments];
#pragma unroll
    for (int f = 0; f < kWarpFragments; ++f) {
      weights[f] = exponentiate(probabilities[f], scores[f], query_scales[f], scales);
    }
#pragma unroll
    for (int f = 0; f < kWarpFragments; ++f) weights[f] = outputs[f].weigh(weights[f]);
    await_block_copies();
    accumulate(outputs, probabilities, shared, weights, scales.value);
    __syncthreads();
  }
#pragma unroll
  for (int f = 0; f < kWarpFragments; ++f) {
    outputs[f].store(output, tiles, blockIdx.x, top + f * kFragmentRows);
  }
#endif
}

}  // namespace trt_fuse::attention::portable

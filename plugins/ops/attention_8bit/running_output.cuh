// Online softmax, for both main loops.
//
// A tile's probabilities are relative to the row's best score in that tile, so they always use the
// full range of their narrow type. The tile's product with V starts from zero, since the tensor
// cores' own sums keep only 11 to 14 bits, and is then weighted and added to an FP32 sum.
#pragma once

#include <cfloat>

#include "device/activations.cuh"
#include "gemm/fragment.cuh"
#include "ops/attention_8bit/tiles.h"

namespace trt_fuse::attention {

// The best score in one of a thread's two rows. Scores are laid out as a Fragment's values.
template <int kCount>
__device__ int best_score(uint32_t const (&scores)[kCount], int half) {
  Array<int, 2> best;  // two chains, to halve the latency
#pragma unroll
  for (int pair = 0; pair < kCount / 4; ++pair) {
    int const left = scores[4 * pair + 2 * half], right = scores[4 * pair + 2 * half + 1];
    best[pair % 2] = pair < 2 ? max(left, right) : __vimax3_s32(best[pair % 2], left, right);
  }
  int result = max(best[0], best[1]);
  result = max(result, __shfl_xor_sync(~0u, result, 1));
  return max(result, __shfl_xor_sync(~0u, result, 2));
}

// Returns x * slope + addend, rounded, for integers below 2^24. Read as floats they are subnormals,
// so fma needs no conversion. A result below zero has its sign bit set, and is later packed as 0.
//
// This is all there is to the exponential. A float's bit pattern grows by the same amount with each
// power of two, so the pattern of 2^x is nearly linear in x (Schraudolph, 1999). It is too large by
// 0 to 6%. Softmax cancels the average, which leaves 1.8% RMS, against the 2.6% of rounding to FP8
// at all. The best score gets a mantissa of 1.75, at which the excess is just the average.
__device__ inline uint32_t scale_pattern(uint32_t x, float slope, uint32_t addend) {
  asm("fma.rn.f32 %0, %0, %1, %2;" : "+r"(x) : "f"(slope), "r"(addend));
  return x;
}

// A warp's 16 rows of the output.
template <int kSize>
class RunningOutput {
 public:
  Fragment<kSize> sums{};
  Floats<2> denominators{};

  // Returns the weights of a tile whose best scores, in log2 units, are `tops`.
  __device__ Floats<2> weigh(Floats<2> const& tops) {
    // FP32 has room for weights far above 1, so the sums are seldom rescaled.
    constexpr float kSlack = 16;
    if (__any_sync(~0u, fmaxf(tops[0] - references_[0], tops[1] - references_[1]) > kSlack)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) rescale(half, fmaxf(references_[half], tops[half]));
    }
    return {fast_exp2(tops[0] - references_[0]), fast_exp2(tops[1] - references_[1])};
  }

  // `top` is the first of the warp's rows in the tile. A row with no key becomes zeros.
  __device__ void store(Output const& output, Tiles const& tiles, int query_tile, int top) {
    int const sample_head = query_tile / tiles.query_tiles;
    int const sample = sample_head / tiles.query_heads, head = sample_head % tiles.query_heads;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int const token = query_tile % tiles.query_tiles * kTileTokens + top + sums.row(half);
      if (token >= output.tokens) continue;
      int64_t const row = (int64_t{sample} * output.tokens + token) * tiles.query_heads + head;
      if (output.type == ElementType::kFloat32) {
        store_row<float>(output, row, half);
      } else if (output.type == ElementType::kFloat16) {
        store_row<__half>(output, row, half);
      } else {
        store_row<__nv_bfloat16>(output, row, half);
      }
    }
  }

  // Leaves the sums over a part of the keys for merge().
  __device__ void save(uint4* partial, int top) const {
    auto const vectors = bit_cast<Array<uint4, kVectors>>(*this);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) partial[place(top, i)] = vectors[i];
  }

  __device__ void merge(uint4 const* partial, int top) {
    Array<uint4, kVectors> vectors;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) vectors[i] = partial[place(top, i)];
    auto other = bit_cast<RunningOutput>(vectors);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rescale(half, fmaxf(references_[half], other.references_[half]));
      other.rescale(half, references_[half]);
      denominators[half] += other.denominators[half];
    }
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) sums.values[i] += other.sums.values[i];
  }

 private:
  static constexpr int kVectors = kSize / 8 + 1;

  __device__ static int place(int top, int vector) {
    return (top / kFragmentRows * kVectors + vector) * kWarpSize + lane();
  }

  __device__ void rescale(int half, float reference) {
    float const factor = fast_exp2(references_[half] - reference);
    references_[half] = reference;
    denominators[half] *= factor;
#pragma unroll
    for (int i = 0; i < kSize / 4; ++i) sums.at(half, i / 2, i % 2) *= factor;
  }

  template <class T>
  __device__ void store_row(Output const& output, int64_t row, int half) {
    float const factor = denominators[half] == 0 ? 0 : fast_reciprocal(denominators[half]);
    T* const target = as<T>(output.data) + row * output.head_size;
#pragma unroll
    for (int group = 0; group < kSize / 32; ++group) {
      int const channel = 32 * group + lane() % 4 * 8;  // see value_row()
      Floats<8> values;
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = sums.at(half, 4 * group + i / 2, i % 2) * factor;
      auto const rounded = Packed<T, 8>::rounded(values);
      if (output.aligned) {
        if (channel < output.head_size) rounded.store(target + channel);
        continue;
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (channel + i < output.head_size) target[channel + i] = rounded.elements()[i];
      }
    }
  }

  Floats<2> references_{-FLT_MAX, -FLT_MAX};  // the scores whose weight is 1
};

}  // namespace trt_fuse::attention

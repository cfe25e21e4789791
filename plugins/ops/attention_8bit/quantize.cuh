// The pass that reads Q, K and V, once each, and writes their tiles. A block takes one of the three
// for one tile.
//
// K is centred, which softmax doesn't notice but which spends INT8's range on what differs between
// keys. Any centre is as exact as another, so the mean of a few keys serves, and needs no pass of
// its own: each block finds the same one.
#pragma once

#include <cuda_fp8.h>

#include "ops/attention_8bit/kernel.h"
#include "ops/attention_8bit/slab.cuh"
#include "ops/attention_8bit/tiles.h"

namespace trt_fuse::attention {

constexpr int kMeanSamples = 32;
constexpr int kSlabRows = kTileTokens + kMeanSamples;
// Within FP8's range, and 64 of them within FP16's.
constexpr float kLargestValue = 256;

// Unlike fmaxf, it keeps a NaN, which then reaches the output through the scale.
__device__ inline float larger_magnitude(float largest, float value) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(value)));
  return largest;
}

struct Magnitude {
  float largest = 1e-30f;  // so that zeros have a scale too

  __device__ void merge(Magnitude const& other) { include(Floats<1>{other.largest}); }

  template <int N>
  __device__ void include(Floats<N> const& values) {
#pragma unroll
    for (float const value : values.items) largest = larger_magnitude(largest, value);
  }

  // Every thread of the block must call it, once.
  __device__ float of_block() const {
    constexpr int kWarps = kSlabThreads / kWarpSize;
    __shared__ float partials[kWarps];
    float const of_warp = reduce_lanes(*this, kWarpSize).largest;
    if (block_rank() % kWarpSize == 0) partials[block_rank() / kWarpSize] = of_warp;
    __syncthreads();
    return reduce_lanes(Magnitude{partials[block_rank() % kWarps]}, kWarps).largest;
  }
};

// Two lanes of a warp share a row, and take its chunks in turn.
__device__ inline int int8_row() { return block_rank() / kWarpSize * 16 + block_rank() % 16; }

template <class Visitor>
__device__ void for_int8_chunks(TileLayout const& layout, Visitor visit) {
#pragma unroll 1
  for (int chunk = block_rank() / 16 % 2; chunk < layout.channel_chunks(); chunk += 2) visit(chunk);
}

// Writes this thread's part of a row of an INT8 matrix, and returns its scale. read(chunk) gives 16
// values, and spread(magnitude) the largest among all the threads that share a scale.
template <class Read, class Spread>
__device__ float write_int8(uint4* row, int rows, TileLayout const& layout, Read read,
                            Spread spread) {
  constexpr float kRounder = 0x1.8p23f;  // leaves the nearest integer in the lowest bits
  Magnitude magnitude;
  for_int8_chunks(layout, [&](int chunk) { magnitude.include(read(chunk)); });
  float const scale = spread(magnitude) * (1.f / 127), factor = fast_reciprocal(scale);
  for_int8_chunks(layout, [&](int chunk) {
    Floats<16> const values = read(chunk);
    auto const pair = [&](int i) {
      return __byte_perm(__float_as_uint(fmaf(values[i], factor, kRounder)),
                         __float_as_uint(fmaf(values[i + 1], factor, kRounder)), 0x40);
    };
    auto const word = [&](int i) { return __byte_perm(pair(i), pair(i + 2), 0x5410); };
    row[chunk * rows] = {word(0), word(4), word(8), word(12)};
  });
  return scale;
}

template <class Slab>
__device__ void write_queries(Slab const& slab, uint4* tile, TileLayout const& layout,
                              float softmax_scale) {
  float const scale = write_int8(
      tile + int8_row(), kTileTokens, layout,
      [&](int chunk) { return slab.template read<16>(int8_row(), 16 * chunk); },
      [](Magnitude own) {
        return larger_magnitude(own.largest, __shfl_xor_sync(~0u, own.largest, 16));
      });
  if (block_rank() % kWarpSize >= 16) return;
  as<float>(tile + layout.int8_matrix())[int8_row()] = scale * softmax_scale * kLog2OfE;
}

__device__ inline KeyScales& scales_of_step(uint4* tile, TileLayout const& layout, int step) {
  return *as<KeyScales>(tile + step * layout.step() + layout.key_scales());
}

template <class Slab>
__device__ void write_keys(Slab const& slab, uint4* tile, TileLayout const& layout, int samples) {
  __shared__ alignas(kVectorBytes) float offsets[kLargestHeadSize];
  if (int const channel = block_rank(); channel < layout.size) {
    float sum = 0;
#pragma unroll 8
    for (int r = kTileTokens; r < kSlabRows; ++r) sum += float(slab.row(r)[channel]);
    offsets[channel] = -sum * fast_reciprocal(max(samples, 1));
  }
  // A row with no token repeats the nearest earlier one that has one, or else the last that has.
  int row = int8_row();
  for (int i = 0; i < kTileTokens && slab.tokens[row] == kNoToken; ++i) {
    row = (row + kTileTokens - 1) % kTileTokens;
  }
  __syncthreads();

  auto const centred = [&](int chunk) {
    return slab.template read<16>(row, 16 * chunk) +
           Packed<float, 16>::load(offsets + 16 * chunk).floats();
  };
  int const rows = layout.step_keys(), step = int8_row() >= rows;
  float const scale = write_int8(tile + int8_row() + step * (layout.step() - rows), rows, layout,
                                 centred, [](Magnitude own) { return own.of_block(); });
  if (block_rank() >= layout.steps()) return;
  auto& scales = scales_of_step(tile, layout, block_rank());
  scales.key = scale;
  scales.bias = slab.tokens[row] == kNoToken ? -INFINITY : 0;
}

__device__ inline uint4 value_vector(Floats<8> const& values) {
  return Packed<__half>::rounded(values).words[0];
}

__device__ inline uint4 value_vector(Floats<16> const& values) {
  auto const word = [&](int i) {
    auto const at = [&](int j) { return values[fp8_key(i + j)]; };
    return __nv_fp8x4_e4m3(float4{at(0), at(1), at(2), at(3)}).__x;
  };
  return {word(0), word(4), word(8), word(12)};
}

// kKeys is how many fit in a vector. A warp takes a chunk of them, and a lane two channels.
template <int kKeys, class Slab>
__device__ void transpose_values(Slab const& slab, uint4* tile, TileLayout const& layout,
                                 float factor) {
  int const lane = block_rank() % kWarpSize;
#pragma unroll 1
  for (int key = block_rank() / kWarpSize * kKeys; key < kTileTokens;
       key += kSlabThreads / kWarpSize * kKeys) {
    uint4* const chunk = tile + key / kKeys / kStepChunks * layout.step() + layout.values() +
                         key / kKeys % kStepChunks * layout.value_rows();
    Floats<kKeys> rows[2];
#pragma unroll 1
    for (int channel = 2 * lane; channel < layout.size; channel += 2 * kWarpSize) {
#pragma unroll
      for (int i = 0; i < kKeys; ++i) {
        Floats<2> const pair = slab.template read<2>(key + i, channel);
        rows[0][i] = pair[0] * factor;
        rows[1][i] = pair[1] * factor;
      }
      chunk[value_row(channel)] = value_vector(rows[0]);
      chunk[value_row(channel) + 1] = value_vector(rows[1]);
    }
#pragma unroll
    for (int i = 0; i < kKeys; ++i) rows[0][i] = slab.tokens[key + i] != kNoToken;
    if (lane < kCountingRows) chunk[layout.size + lane] = value_vector(rows[0]);
  }
}

template <class Slab>
__device__ void write_values(Slab const& slab, uint4* tile, TileLayout const& layout) {
  Magnitude magnitude;
  for_int8_chunks(layout, [&](int chunk) {
    magnitude.include(slab.template read<16>(int8_row(), 16 * chunk));
  });
  float const scale = magnitude.of_block() * (1 / kLargestValue);
  layout.value_bytes == 1 ? transpose_values<16>(slab, tile, layout, fast_reciprocal(scale))
                          : transpose_values<8>(slab, tile, layout, fast_reciprocal(scale));
  if (block_rank() < layout.steps()) scales_of_step(tile, layout, block_rank()).value = scale;
}

// The blocks take K, then Q, then V: the slowest first. `inverse_rmss` are for Q and K, or null.
template <class T, int N>
__global__ void __launch_bounds__(kSlabThreads, 4)
    quantize(__grid_constant__ AttentionArguments const attention,
             __grid_constant__ Tiles const tiles,
             __grid_constant__ Array<float*, 2> const inverse_rmss) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(kVectorBytes) char bytes[];
  __shared__ int tokens[kSlabRows];
  int const key_blocks = tiles.all_key_tiles(), first_value = gridDim.x - key_blocks;
  Role const role = blockIdx.x < key_blocks ? kKeys : blockIdx.x < first_value ? kQueries : kValues;
  int const block = blockIdx.x - (role == kKeys ? 0 : role == kQueries ? key_blocks : first_value);
  QkRopeArguments const& args = attention.inputs[role];
  int const heads = args.sides[0].heads,
            count = role == kQueries ? tiles.query_tiles : tiles.key_tiles;
  // Neighbouring blocks take neighbouring heads, which share their tokens' rows of memory.
  int const head = block % heads, tile = block / heads % count, sample = block / heads / count;
  int const rows = role == kKeys ? kSlabRows : kTileTokens, row = block_rank();
  bool const is_sample = row >= kTileTokens;
  int token = is_sample ? (2 * (row - kTileTokens) + 1) * int64_t{args.tokens} / (2 * kMeanSamples)
                        : tile * kTileTokens + row;
  await_previous_kernel();

  bool const masked = role != kQueries && attention.mask;
  if (row >= rows || token >= args.tokens ||
      (masked && !attention.mask[sample * attention.mask_batch_stride + token])) {
    token = kNoToken;
  }
  if (row < rows) tokens[row] = token;
  int const samples = __syncthreads_count(is_sample && token != kNoToken);

  Slab<T, N> const slab{args, as<T>(bytes), tokens, rows, tiles.layout.size, sample, head};
  slab.start_load();
  await_block_copies();
  if (args.norm != HeadNorm::kNone) {
    slab.normalize(inverse_rmss[role]);
    __syncthreads();
  }
  if (args.rotation != Rotation::kNone) {
    slab.rotate();
    __syncthreads();
  }

  int const index = (sample * heads + head) * count + tile;
  if (role == kQueries) {
    write_queries(slab, tiles.query_tile(index), tiles.layout, attention.scale);
  } else if (role == kKeys) {
    write_keys(slab, tiles.key_tile(index), tiles.layout, samples);
  } else {
    write_values(slab, tiles.key_tile(index), tiles.layout);
  }
#endif
}

}  // namespace trt_fuse::attention

// The quantized tiles that pass from one kernel to the next.
//
// A tile holds 128 tokens of one head, exactly as it will lie in shared memory, so that it is
// loaded by a plain copy. Each matrix is an array [chunk][row] of 16-byte vectors, in which both
// wgmma and ldmatrix find eight rows side by side, with no bank conflict.
//
//   A query tile: Q in INT8, then a float scale for each row.
//   A key tile:   for each step of the main loop, K in INT8, V transposed, then the KeyScales.
//
// A step is the whole tile if V is in FP8, and half of it in FP16.
//
// The transposed V has 8 more rows, which are 1 for each key that counts. So the second product
// also gives softmax's denominator. A key that is masked, or past the end, is 0 in all of V's rows
// and repeats another key in K. The main loops therefore need no mask.
#pragma once

#include <vector_types.h>

#include <array>

#include "device/element_type.h"

namespace trt_fuse::attention {

constexpr int kTileTokens = 128;
constexpr int kCountingRows = 8;
constexpr int kStepChunks = 8;     // of V's keys
constexpr int kClusterBlocks = 2;  // on Hopper, query tiles that share the loads of their keys
constexpr std::array kPaddedSizes = {64, 96, 128};

struct alignas(kVectorBytes) KeyScales {
  float key;
  float value;
  float bias;  // for the scores: -inf if no key counts, and otherwise 0
};

// Sizes and offsets, in vectors.
struct TileLayout {
  int size;  // of a head, padded
  int value_bytes;

  __host__ __device__ constexpr int channel_chunks() const { return size / kVectorBytes; }
  __host__ __device__ constexpr int int8_matrix() const { return channel_chunks() * kTileTokens; }
  __host__ __device__ constexpr int value_rows() const { return size + kCountingRows; }
  __host__ __device__ constexpr int steps() const { return value_bytes; }
  __host__ __device__ constexpr int step_keys() const { return kTileTokens >> (steps() - 1); }
  // Within a step.
  __host__ __device__ constexpr int values() const { return channel_chunks() * step_keys(); }
  __host__ __device__ constexpr int key_scales() const {
    return values() + kStepChunks * value_rows();
  }
  // These are whole cache lines.
  __host__ __device__ constexpr int step() const { return key_scales() + 8; }
  __host__ __device__ constexpr int query_tile() const { return int8_matrix() + kTileTokens / 4; }
  __host__ __device__ constexpr int key_tile() const { return steps() * step(); }
  // A query tile's RunningOutputs: each row's sums in FP32, and two vectors for its weights.
  __host__ __device__ constexpr int partial_output() const { return kTileTokens * (size / 4 + 2); }
};

// The row of the transposed V that holds a channel. This order leaves each thread with eight
// neighbouring channels of the output, which it stores as one vector.
__host__ __device__ constexpr int value_row(int channel) {
  return channel / 32 * 32 + channel % 8 / 2 * 8 + channel % 32 / 8 * 2 + channel % 2;
}

// Which of 16 keys lies at a place in a vector of FP8 values. A thread's accumulators hold the
// scores of keys 2t, 2t + 1, 2t + 8 and 2t + 9, and it passes them on as places 4t to 4t + 3.
__host__ __device__ constexpr int fp8_key(int place) {
  return place / 4 * 2 + place % 4 / 2 * 8 + place % 2;
}

struct Tiles {
  uint4* queries;   // (batch, query heads, query tiles)
  uint4* keys;      // (batch, key heads, key tiles)
  uint4* partials;  // (parts, split tiles): see KeySplit
  TileLayout layout;
  int batch;
  int query_heads;
  int key_heads;
  int query_tiles;  // a multiple of kClusterBlocks
  int key_tiles;    // at least 1

  __host__ __device__ int64_t all_query_tiles() const {
    return int64_t{batch} * query_heads * query_tiles;
  }
  __host__ __device__ int64_t all_key_tiles() const {
    return int64_t{batch} * key_heads * key_tiles;
  }

  __device__ uint4* query_tile(int index) const {
    return queries + int64_t{index} * layout.query_tile();
  }
  __device__ uint4* key_tile(int index) const { return keys + int64_t{index} * layout.key_tile(); }
  __device__ uint4* partial(int index) const { return partials + index * layout.partial_output(); }

  // The first of the key tiles that a query tile attends to.
  __device__ uint4 const* keys_of(int query_tile) const {
    return key_tile(query_tile / query_tiles / (query_heads / key_heads) * key_tiles);
  }
};

struct Output {
  void* data;
  int tokens;
  int head_size;
  ElementType type;
  bool aligned;  // whether every eight channels start at a whole vector
};

void attend_on_hopper(Tiles const& tiles, Output const& output, cudaStream_t stream);

}  // namespace trt_fuse::attention

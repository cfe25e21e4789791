// One head of a tile's tokens in shared memory, where its norm and rotation are applied.
#pragma once

#include "device/activations.cuh"
#include "device/team.cuh"
#include "ops/qk_rope/kernel.h"

namespace trt_fuse::attention {

constexpr int kSlabThreads = 256;
constexpr int kNoToken = -1;

template <class T>
__device__ T const* head_of(QkRopeArguments const& args, int sample, int token, int head) {
  bool const second = token >= args.first_tokens;
  HeadTensor const& tensor = args.sides[0].inputs[second];
  return as<T>(tensor.data) + sample * tensor.batch_stride +
         (token - second * args.first_tokens) * tensor.token_stride + head * tensor.head_stride;
}

__device__ inline float inverse_rms(QkRopeArguments const& args, float squares, int heads) {
  return rsqrtf(fmaf(squares, fast_reciprocal(heads * args.head_size), args.epsilon));
}

// A warp takes a token, for a norm that spans all heads.
template <class T, int N>
__global__ void measure_tokens(__grid_constant__ QkRopeArguments const args, float* inverse_rmss) {
  int64_t const index = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (index >= int64_t{args.batch} * args.tokens) return;
  int const heads = args.sides[0].heads, pieces = args.head_size / N;
  int const sample = int(index) / args.tokens, token = int(index) % args.tokens;
  await_previous_kernel();
  Sums<1> squares;
#pragma unroll 4
  for (int i = threadIdx.x; i < heads * pieces; i += kWarpSize) {
    T const* const piece = head_of<T>(args, sample, token, i / pieces) + i % pieces * N;
    squares.terms[0] += sum_of_squares(Packed<T, N>::load(piece).floats());
  }
  float const total = reduce_lanes(squares, kWarpSize).terms[0];
  if (threadIdx.x == 0) inverse_rmss[index] = inverse_rms(args, total, heads);
}

// A team of lanes takes a row, and each lane N channels at a time: 8, or 1 if anything is
// unaligned. Padding, and a row with no token, are zeros.
template <class T, int N>
struct Slab {
  QkRopeArguments const& args;
  T* data;
  int const* tokens;  // of each row
  int rows;
  int size;  // padded
  int sample;
  int head;

  // A vector of padding spreads the rows over the banks.
  __host__ __device__ static int pitch(int size) { return size + kVectorWidth<T>; }
  __device__ T* row(int index) const { return data + index * pitch(size); }

  template <int kCount>
  __device__ Floats<kCount> read(int index, int channel) const {
    return Packed<T, kCount>::load(row(index) + channel).floats();
  }

  // Complete after await_block_copies().
  __device__ void start_load() const {
    constexpr int kWidth = N == 1 ? 1 : kVectorWidth<T>;
    for (int r = threadIdx.y; r < rows; r += blockDim.y) {
      int const end = tokens[r] == kNoToken ? 0 : args.head_size;
      T const* const source = head_of<T>(args, sample, tokens[r], head);
#pragma unroll 1
      for (int c = threadIdx.x * kWidth; c < size; c += blockDim.x * kWidth) {
        if (c >= end) {
          Packed<T, kWidth>{}.store(row(r) + c);
        } else if constexpr (N == 1) {
          row(r)[c] = source[c];
        } else {
          start_vector_copy(row(r) + c, source + c);
        }
      }
    }
  }

  // `inverse_rmss` are measure_tokens()'s, or null for a norm of each head.
  __device__ void normalize(float const* inverse_rmss) const {
    int const first_weight = inverse_rmss ? head * args.head_size : 0;
#pragma unroll 2
    for (int r = threadIdx.y; r < rows; r += blockDim.y) {
      int const token = tokens[r];
      float factor = 0;
      if (!inverse_rmss) {
        Sums<1> squares;
        if (threadIdx.x * 8 < size) squares.terms[0] = sum_of_squares(read<8>(r, threadIdx.x * 8));
        factor = inverse_rms(args, reduce_lanes(squares, blockDim.x).terms[0], 1);
        if (N == 1) __syncwarp();
      }
      if (token == kNoToken) continue;
      if (inverse_rmss) factor = inverse_rmss[sample * args.tokens + token];
      void const* const weights = args.sides[0].weights[token >= args.first_tokens];
      for_pieces<N>(args.head_size, [&](int c) {
        Floats<N> values = read<N>(r, c);
        Floats<N> const scales = floats_or<T, N>(weights, args.weight_type, first_weight + c);
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = values[i] * factor * scales[i];
        Packed<T, N>::rounded(values).store(row(r) + c);
      });
    }
  }

  __device__ void rotate() const {
    args.table_type == ElementType::kFloat32 ? rotate_by<float>() : rotate_by<T>();
  }

 private:
  static constexpr int kRowsAtOnce = 2;
  static constexpr int kPairs = (N + 1) / 2;
  using Pairs = Array<Floats<kPairs>, 2>;  // the first channels of some pairs, and the second

  // A team is wide enough for a whole row in one go, unless N is 1.
  template <int kCount, class Visitor>
  __device__ static void for_pieces(int end, Visitor visit) {
#pragma unroll 1
    for (int start = threadIdx.x * kCount; start < end; start += blockDim.x * kCount) {
      visit(start);
      if (N > 1) break;
    }
  }

  template <class Table>
  __device__ void rotate_by() const {
    if (args.tokens == 0) return;
    for_pieces<kPairs>(args.rotary_size / 2, [&](int pair) {
    // With no branch inside, several rows' tables load at once. Zeros stay zeros at any angle.
#pragma unroll 1
      for (int first = threadIdx.y; first < rows; first += kRowsAtOnce * blockDim.y) {
        Pairs cos[kRowsAtOnce], sin[kRowsAtOnce];
#pragma unroll
        for (int j = 0; j < kRowsAtOnce; ++j) {
          int const token = max(tokens[min(first + j * blockDim.y, rows - 1)], 0);
          int64_t const entry =
              sample * args.table_batch_stride + int64_t{token} * args.table_width;
          cos[j] = load_pairs(as<Table>(args.cos) + entry, pair, args.table_width);
          sin[j] = load_pairs(as<Table>(args.sin) + entry, pair, args.table_width);
        }
#pragma unroll
        for (int j = 0; j < kRowsAtOnce; ++j) {
          int const r = first + j * blockDim.y;
          if (r >= rows) break;
          Pairs const x = load_pairs(row(r), pair, args.rotary_size);
          Pairs y;
#pragma unroll
          for (int i = 0; i < kPairs; ++i) {
            y[0][i] = x[0][i] * cos[j][0][i] - x[1][i] * sin[j][0][i];
            y[1][i] = x[1][i] * cos[j][1][i] + x[0][i] * sin[j][1][i];
          }
          store_pairs(row(r), pair, y);
        }
      }
    });
  }

  // `width` is rotary_size, or half that if both channels of a pair share an entry.
  template <class Element>
  __device__ Pairs load_pairs(Element const* source, int pair, int width) const {
    auto const load = [&](int at) { return Packed<Element, kPairs>::load(source + at).floats(); };
    bool const shared = width != args.rotary_size;
    bool const interleaved = !shared && args.rotation == Rotation::kInterleaved;
    int const first = interleaved ? 2 * pair : pair;
    Pairs const stored{load(first), load(first + (shared ? 0 : interleaved ? kPairs : width / 2))};
    Pairs pairs;
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      pairs[i % 2][i / 2] = interleaved ? stored[i / kPairs][i % kPairs] : stored[i % 2][i / 2];
    }
    return pairs;
  }

  __device__ void store_pairs(T* target, int pair, Pairs const& pairs) const {
    if (args.rotation == Rotation::kHalves) {
      Packed<T, kPairs>::rounded(pairs[0]).store(target + pair);
      Packed<T, kPairs>::rounded(pairs[1]).store(target + args.rotary_size / 2 + pair);
      return;
    }
    Floats<2 * kPairs> stored;
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) stored[i] = pairs[i % 2][i / 2];
    Packed<T, 2 * kPairs>::rounded(stored).store(target + 2 * pair);
  }
};

}  // namespace trt_fuse::attention

// y = x / sqrt(mean(x * x) + epsilon) * weight along the last axis, with FP32 statistics.
// A block takes one row, and holds it in registers between the two passes.

constexpr int kHeld = 4;  // packs for each thread; what a longer row has beyond is read again

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  T item[kCount];
};

template <class T, int kCount>
__device__ bool starts_a_pack(T const* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % sizeof(Pack<T, kCount>) == 0;
}

__device__ float warp_sum(float value) {
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

__device__ float block_sum(float value) {
  __shared__ float of_warp[32];
  unsigned const lane = threadIdx.x % 32;
  value = warp_sum(value);
  if (lane == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(lane < blockDim.x / 32 ? of_warp[lane] : 0.0f);
}

template <int kCount, class T, class W>
__device__ void normalise(T const* row, W const* weight, T* result, int64_t width) {
  using Items = Pack<T, kCount>;
  auto const* const in = reinterpret_cast<Items const*>(row);
  auto const* const weights = reinterpret_cast<Pack<W, kCount> const*>(weight);
  auto* const out = reinterpret_cast<Items*>(result);
  unsigned const packs = width / kCount, beyond = threadIdx.x + kHeld * blockDim.x;

  // Every load is under way before the first is waited for.
  Items held[kHeld] = {};
#pragma unroll
  for (int k = 0; k < kHeld; ++k) {
    if (unsigned const i = threadIdx.x + k * blockDim.x; i < packs) held[k] = in[i];
  }
  float squares = 0;
  auto const add = [&](Items const pack) {
#pragma unroll
    for (float const value : pack.item) squares += value * value;
  };
#pragma unroll
  for (int k = 0; k < kHeld; ++k) add(held[k]);
#pragma unroll 1
  for (unsigned i = beyond; i < packs; i += blockDim.x) add(in[i]);

  float const scale = rsqrtf(block_sum(squares) / width + epsilon);
  auto const write = [&](unsigned i, Items pack) {
    auto const factors = weights[i];
#pragma unroll
    for (int j = 0; j < kCount; ++j) pack.item[j] = pack.item[j] * scale * factors.item[j];
    out[i] = pack;
  };
#pragma unroll
  for (int k = 0; k < kHeld; ++k) {
    if (unsigned const i = threadIdx.x + k * blockDim.x; i < packs) write(i, held[k]);
  }
#pragma unroll 1
  for (unsigned i = beyond; i < packs; i += blockDim.x) write(i, in[i]);
}

__global__ void __launch_bounds__(1024) rms_norm(Input0 x, Input1 weight, Output0 y) {
  using T = Input0::Element;
  constexpr int kCount = 16 / sizeof(T);
  int64_t const width = x.shape[Input0::rank - 1], start = blockIdx.x * width;
  if (width % kCount == 0 && starts_a_pack<T, kCount>(x.data) && starts_a_pack<T, kCount>(y.data) &&
      starts_a_pack<Input1::Element, kCount>(weight.data)) {
    normalise<kCount>(x.data + start, weight.data, y.data + start, width);
  } else {
    normalise<1>(x.data + start, weight.data, y.data + start, width);
  }
}

// Gate, scale and shift are usually the same for all of a sample's tokens, so they come from the
// L1 cache, and only x and the branch from memory.
#include "ops/adaln/kernel.h"

#include <cuda_fp8.h>

#include "rows/normalize.cuh"

namespace trt_fuse {
namespace {

// With one tensor to read, a thread takes more of it, to have enough bytes in flight.
template <class T>
struct LoadX {
  static constexpr int kOperands = 4;  // as LoadGatedSum's
  static constexpr int kValuesPerThread = 24;

  T const* x;

  template <int N>
  using Inputs = Packed<T, N>;

  bool aligned() const { return vector_aligned(x); }

  __device__ void seek(int64_t const* offsets, int64_t) { x += offsets[0]; }

  template <int N>
  __device__ Inputs<N> load(int channel) const {
    return Packed<T, N>::load(x + channel);
  }

  template <int N>
  __device__ Floats<N> combine(Packed<T, N> const& inputs, int) const {
    return inputs.floats();
  }

  template <int N>
  __device__ void store(Floats<N> const&, int) const {}
};

template <class T, class Modulation>
struct LoadGatedSum {
  static constexpr int kOperands = 4;  // x, branch, gate and sum
  static constexpr int kValuesPerThread = 16;

  T const* x;
  T const* branch;
  Modulation const* gate;
  T* sum;

  template <int N>
  struct Inputs {
    Packed<T, N> x, branch;
    Packed<Modulation, N> gate;
  };

  bool aligned() const { return vector_aligned(x, branch, gate, sum); }

  __device__ void seek(int64_t const* offsets, int64_t) {
    x += offsets[0];
    branch += offsets[1];
    gate += offsets[2];
    sum += offsets[3];
  }

  template <int N>
  __device__ Inputs<N> load(int channel) const {
    Inputs<N> inputs{Packed<T, N>::load(x + channel), Packed<T, N>::load(branch + channel)};
    if (gate) inputs.gate = Packed<Modulation, N>::load(gate + channel);
    return inputs;
  }

  template <int N>
  __device__ Floats<N> combine(Inputs<N> const& inputs, int) const {
    if (!gate) return inputs.x.floats() + inputs.branch.floats();
    return multiply_add(inputs.gate.floats(), inputs.branch.floats(), inputs.x.floats());
  }

  template <int N>
  __device__ void store(Floats<N> const& values, int channel) const {
    if (sum) Packed<T, N>::rounded(values).store(sum + channel);
  }
};

// Older GPUs have no FP8, and the op refuses them.
template <int N>
__device__ void store_fp8(uint8_t* target, Floats<N> const& values, float factor) {
#if __CUDA_ARCH__ >= 890
  if constexpr (N == 1) {
    *target = __nv_fp8_e4m3(values[0] * factor).__x;
  } else {
    Array<uint16_t, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      pairs[i] = __nv_fp8x2_e4m3(float2{values[2 * i] * factor, values[2 * i + 1] * factor}).__x;
    }
    bit_cast<Packed<uint8_t, N>>(pairs).store(target);
  }
#endif
}

template <class T, class Modulation, bool kEarly>
struct StoreModulated {
  static constexpr int kOperands = 2;  // scale and shift
  static constexpr bool kLoadsEarly = kEarly && kWorthPreloading<Modulation>;

  uint8_t* y;
  float fp8_factor;  // 0 for a result of type T
  void const* gamma;
  void const* beta;
  ElementType parameter_type;
  Modulation const* scale;
  Modulation const* shift;

  template <int N>
  struct Inputs {
    Packed<Modulation, N> scale, shift;
  };

  bool aligned() const { return vector_aligned(y, gamma, beta, scale, shift); }

  __device__ void seek(int64_t const* offsets, int64_t row_start) {
    y += row_start * (fp8_factor ? 1 : sizeof(T));
    scale += offsets[0];
    shift += offsets[1];
  }

  // What is absent is zero.
  template <int N>
  __device__ Inputs<N> load(int channel) const {
    Inputs<N> inputs{};
    if (scale) inputs.scale = Packed<Modulation, N>::load(scale + channel);
    if (shift) inputs.shift = Packed<Modulation, N>::load(shift + channel);
    return inputs;
  }

  template <int N>
  __device__ void store(Floats<N> values, Inputs<N> const& by, int channel) const {
    if (gamma) values = values * floats_or<T, N>(gamma, parameter_type, channel);
    if (beta) values = values + floats_or<T, N>(beta, parameter_type, channel);
    Floats<N> const scales = by.scale.floats(), shifts = by.shift.floats();
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = fmaf(values[i], 1 + scales[i], shifts[i]);
    if (fp8_factor) return store_fp8(y + channel, values, fp8_factor);
    Packed<T, N>::rounded(values).store(as<T>(y) + channel);
  }
};

// Loading scale and shift along with x hides their latency, where the registers can be spared.
template <class T, class Modulation, bool kEarly, class Load>
void modulate(AdaLnArguments const& args, Load const& load, cudaStream_t stream) {
  using Store = StoreModulated<T, Modulation, kEarly>;
  Store const store{as<uint8_t>(args.modulated),
                    args.fp8_scale ? 1 / args.fp8_scale : 0,
                    args.gamma,
                    args.beta,
                    args.parameter_type,
                    as<Modulation>(args.scale),
                    as<Modulation>(args.shift)};
  auto const normalize = args.norm == Norm::kLayer ? rows::normalize<T, Norm::kLayer, Load, Store>
                                                   : rows::normalize<T, Norm::kRms, Load, Store>;
  normalize(args.layout, args.type, load, store, args.epsilon, stream);
}

}  // namespace

void adaln(AdaLnArguments const& args, cudaStream_t stream) {
  with_float_type(args.type, [&]<class T>(T) {
    with_float_or<T>(args.modulation_type, [&]<class Modulation>(Modulation) {
      if (!args.branch)
        return modulate<T, Modulation, false>(args, LoadX<T>{as<T>(args.x)}, stream);
      LoadGatedSum<T, Modulation> const load{as<T>(args.x), as<T>(args.branch),
                                             as<Modulation>(args.gate), as<T>(args.sum)};
      modulate<T, Modulation, true>(args, load, stream);
    });
  });
}

}  // namespace trt_fuse

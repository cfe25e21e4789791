// Hooks for normalize.cuh that several ops use.
#pragma once

#include "device/moments.cuh"

namespace trt_fuse::rows {

// Loads x + residual + bias, and writes that sum if it is wanted.
template <class T>
struct LoadSum {
  static constexpr int kOperands = 2;  // x and residual
  static constexpr int kValuesPerThread = 24;

  T const* x;
  T const* residual;
  T const* bias;  // may be null
  T* sum;         // may be null

  template <int N>
  struct Inputs {
    Packed<T, N> x, residual, bias;
  };

  bool aligned() const { return vector_aligned(x, residual, bias, sum); }

  __device__ void seek(int64_t const* offsets, int64_t row_start) {
    x += offsets[0];
    residual += offsets[1];
    if (sum) sum += row_start;
  }

  template <int N>
  __device__ Inputs<N> load(int channel) const {
    Inputs<N> inputs{Packed<T, N>::load(x + channel), Packed<T, N>::load(residual + channel)};
    if (bias) inputs.bias = Packed<T, N>::load(bias + channel);
    return inputs;
  }

  template <int N>
  __device__ Floats<N> combine(Inputs<N> const& inputs, int) const {
    Floats<N> const total = inputs.x.floats() + inputs.residual.floats();
    return bias ? total + inputs.bias.floats() : total;
  }

  template <int N>
  __device__ void store(Floats<N> const& values, int channel) const {
    if (sum) Packed<T, N>::rounded(values).store(sum + channel);
  }
};

// Stores values * gamma, plus beta if kWithBeta.
template <class T, class Parameter, bool kWithBeta>
struct StoreAffine {
  static constexpr int kOperands = 0;
  static constexpr bool kLoadsEarly = kWorthPreloading<Parameter>;

  T* y;
  Parameter const* gamma;
  Parameter const* beta;

  template <int N>
  struct Inputs {
    Packed<Parameter, N> gamma, beta;
  };

  bool aligned() const { return vector_aligned(y, gamma, beta); }

  __device__ void seek(int64_t const*, int64_t row_start) { y += row_start; }

  template <int N>
  __device__ Inputs<N> load(int channel) const {
    Inputs<N> inputs{Packed<Parameter, N>::load(gamma + channel)};
    if constexpr (kWithBeta) inputs.beta = Packed<Parameter, N>::load(beta + channel);
    return inputs;
  }

  template <int N>
  __device__ void store(Floats<N> const& values, Inputs<N> const& by, int channel) const {
    Floats<N> const result = kWithBeta ? multiply_add(values, by.gamma.floats(), by.beta.floats())
                                       : values * by.gamma.floats();
    Packed<T, N>::rounded(result).store(y + channel);
  }
};

}  // namespace trt_fuse::rows

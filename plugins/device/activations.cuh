// Activations on the GPU's special-function unit, each within a few FP32 roundings.
#pragma once

namespace trt_fuse {

constexpr float kLog2OfE = 1.4426950408889634f;

__device__ inline float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// One multiply and one instruction. Results below 1e-38 become 0.
__device__ inline float fast_exp(float x) { return fast_exp2(x * kLog2OfE); }

__device__ inline float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline float sigmoid(float x) { return fast_reciprocal(1 + fast_exp(-x)); }

__device__ inline float silu(float x) { return x * sigmoid(x); }

// The normal distribution's tail by Abramowitz and Stegun's 26.2.17, whose error is under 7.5e-8.
// That is as close as FP32's 1 + erf(), in half the instructions.
__device__ inline float gelu(float x) {
  constexpr float kCoefficients[] = {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f,
                                     0.319381530f};
  constexpr float kDensityAtZero = 0.3989422804f;
  float const t = fast_reciprocal(fmaf(0.2316419f, fabsf(x), 1));
  float series = kCoefficients[0] * kDensityAtZero;
#pragma unroll
  for (int i = 1; i < 5; ++i) series = fmaf(series, t, kCoefficients[i] * kDensityAtZero);
  float const tail = series * t * fast_exp2(-0.5f * kLog2OfE * x * x);
  return x * (x < 0 ? tail : 1 - tail);
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
__device__ inline float tanh_gelu(float x) {
  constexpr float kTwiceRootOfTwoOverPi = 1.5957691216f;
  return x * sigmoid(kTwiceRootOfTwoOverPi * x * fmaf(0.044715f * x, x, 1));
}

}  // namespace trt_fuse

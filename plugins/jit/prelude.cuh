// What every kernel compiled by NVRTC starts with. It includes nothing, since a machine with only
// NVRTC has no headers, and since CUDA's 16-bit ones take longer to parse than a kernel to compile.
#pragma once

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;

#define INFINITY __builtin_bit_cast(float, 0x7F800000)
#define NAN __builtin_bit_cast(float, 0x7FFFFFFF)

namespace trt_fuse {

// The 16-bit types are for storage: arithmetic on them is FP32.
struct Half {
  uint16_t bits;

  Half() = default;
  __device__ explicit Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ Half& operator=(float value) { return *this = Half(value); }

  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;

  __device__ explicit BFloat16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    uint32_t const word = __float_as_uint(value);
    bits = value != value ? 0x7FFF : (word + 0x7FFF + (word >> 16 & 1)) >> 16;  // ties to even
#endif
  }

  __device__ BFloat16& operator=(float value) { return *this = BFloat16(value); }
  __device__ operator float() const { return __uint_as_float(uint32_t{bits} << 16); }
};

template <class T>
struct WithoutConst {
  using Type = T;
};
template <class T>
struct WithoutConst<T const> : WithoutConst<T> {};

// Dense and row-major. `data` is aligned to its elements, and perhaps no further.
template <class T, int kRank>
struct Tensor {
  using Element = typename WithoutConst<T>::Type;
  static constexpr int rank = kRank;

  T* data;
  int64_t shape[kRank > 0 ? kRank : 1];

  __device__ T& operator[](int64_t index) const { return data[index]; }

  __device__ int64_t size() const {
    int64_t product = 1;
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) product *= shape[axis];
    return product;
  }
};

}  // namespace trt_fuse

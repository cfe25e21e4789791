// Wide loads and stores, and conversion between storage types and FP32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "device/element_type.h"

namespace trt_fuse {

template <class T>
constexpr int kVectorWidth = kVectorBytes / sizeof(T);

template <class T, int N>
struct Array {
  T items[N];
  __device__ T& operator[](int index) { return items[index]; }
  __device__ T const& operator[](int index) const { return items[index]; }
};

template <int N>
using Floats = Array<float, N>;

template <int N>
__device__ Floats<N> operator+(Floats<N> left, Floats<N> const& right) {
#pragma unroll
  for (int i = 0; i < N; ++i) left[i] += right[i];
  return left;
}

template <int N>
__device__ Floats<N> operator*(Floats<N> left, Floats<N> const& right) {
#pragma unroll
  for (int i = 0; i < N; ++i) left[i] *= right[i];
  return left;
}

template <int N>
__device__ Floats<N> multiply_add(Floats<N> a, Floats<N> const& b, Floats<N> const& addend) {
#pragma unroll
  for (int i = 0; i < N; ++i) a[i] = fmaf(a[i], b[i], addend[i]);
  return a;
}

// Combines values as a balanced tree: a shorter chain than left to right, and more accurate.
template <int kFirst = 0, int kEnd = -1, class T, int N, class Combine>
__device__ T fold(Array<T, N> const& values, Combine combine) {
  constexpr int kCount = (kEnd < 0 ? N : kEnd) - kFirst;
  if constexpr (kCount == 1) {
    return values[kFirst];
  } else {
    constexpr int kMiddle = kFirst + kCount / 2;
    return combine(fold<kFirst, kMiddle>(values, combine),
                   fold<kMiddle, kFirst + kCount>(values, combine));
  }
}

template <int N>
__device__ float sum_of(Floats<N> const& values) {
  return fold(values, [](float a, float b) { return a + b; });
}

template <int N>
__device__ float sum_of_squares(Floats<N> const& values) {
  float sum = 0;
#pragma unroll
  for (float const value : values.items) sum = fmaf(value, value, sum);
  return sum;
}

// The widest machine word that divides kBytes.
template <int kBytes>
using Word =
    std::conditional_t<kBytes % 16 == 0, uint4,
                       std::conditional_t<kBytes % 8 == 0, uint2,
                                          std::conditional_t<kBytes % 4 == 0, uint32_t, uint16_t>>>;

template <class To, class From>
__device__ To bit_cast(From const& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// N elements as they lie in memory. They are held as whole words, so that a load needs no further
// instruction, and so doesn't stall the thread, until its values are used.
template <class T, int N = kVectorWidth<T>>
struct Packed {
  static constexpr int kBytes = N * sizeof(T);
  Word<kBytes> words[kBytes / sizeof(Word<kBytes>)];

  __device__ static Packed load(T const* aligned) {
    return *reinterpret_cast<Packed const*>(aligned);
  }

  __device__ void store(T* aligned) const { *reinterpret_cast<Packed*>(aligned) = *this; }

  __device__ static Packed load(T const* source, bool aligned) {
    if (aligned) return load(source);
    Array<T, N> elements;
#pragma unroll
    for (int i = 0; i < N; ++i) elements[i] = source[i];
    return bit_cast<Packed>(elements);
  }

  __device__ void store(T* destination, bool aligned) const {
    if (aligned) return store(destination);
#pragma unroll
    for (int i = 0; i < N; ++i) destination[i] = elements()[i];
  }

  __device__ static Packed filled(float value) {
    Array<T, N> elements;
#pragma unroll
    for (int i = 0; i < N; ++i) elements[i] = T(value);
    return bit_cast<Packed>(elements);
  }

  __device__ static Packed rounded(Floats<N> const& values) {
    if constexpr (sizeof(T) == 2 && N % 2 == 0) {
      Array<uint32_t, N / 2> pairs;
#pragma unroll
      for (int i = 0; i < N / 2; ++i) pairs[i] = rounded_pair(values[2 * i], values[2 * i + 1]);
      return bit_cast<Packed>(pairs);
    } else {
      Array<T, N> elements;
#pragma unroll
      for (int i = 0; i < N; ++i) elements[i] = T(values[i]);
      return bit_cast<Packed>(elements);
    }
  }

  __device__ Array<T, N> elements() const { return bit_cast<Array<T, N>>(*this); }

  __device__ Floats<N> floats() const {
    Floats<N> values;
    if constexpr (sizeof(T) == 2 && N % 2 == 0) {
      // Taken as elements, the words would be split up, and waited for, as soon as they are loaded.
      auto const pairs = bit_cast<Array<uint32_t, N / 2>>(*this);
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        float2 const pair = widened_pair(pairs[i]);
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
      }
    } else {
      Array<T, N> const stored = elements();
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = float(stored[i]);
    }
    return values;
  }

  // NaN counts for nothing. 16-bit types are compared in pairs, without conversion.
  __device__ float max() const {
    if constexpr (sizeof(T) == 2 && N % 2 == 0) {
      using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
      Pair const pair =
          fold(bit_cast<Array<Pair, N / 2>>(*this), [](Pair a, Pair b) { return __hmax2(a, b); });
      return fmaxf(pair.x, pair.y);
    } else {
      return fold(floats(), [](float a, float b) { return fmaxf(a, b); });
    }
  }

 private:
  __device__ static float2 widened_pair(uint32_t word) {
    if constexpr (std::is_same_v<T, __half>) {
      return __half22float2(bit_cast<__half2>(word));
    } else {
      return {__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000)};
    }
  }

  __device__ static uint32_t rounded_pair(float low, float high) {
    if constexpr (std::is_same_v<T, __half>) {
      return bit_cast<uint32_t>(__floats2half2_rn(low, high));
    } else {
      return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
    }
  }
};

// One element of a tensor that is either FP32 or of type T.
template <class T>
__device__ float float_or(void const* tensor, ElementType type, int index) {
  return type == ElementType::kFloat32 ? static_cast<float const*>(tensor)[index]
                                       : float(static_cast<T const*>(tensor)[index]);
}

// N elements of such a tensor, which must be aligned as one load.
template <class T, int N>
__device__ Floats<N> floats_or(void const* tensor, ElementType type, int64_t index) {
  if (type == ElementType::kFloat32)
    return Packed<float, N>::load(as<float>(tensor) + index).floats();
  return Packed<T, N>::load(as<T>(tensor) + index).floats();
}

// How many elements lie between the last 16-byte boundary and this one.
template <class T>
__device__ int vector_phase(T const* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % kVectorBytes / sizeof(T);
}

// A run of elements, cut into a head, whole aligned vectors and a tail.
template <class T>
struct PeeledRun {
  int head;
  int vectors;
  int loose;  // head and tail together

  __device__ PeeledRun(T const* start, int count, bool use_vectors) {
    head = min(count, -vector_phase(start) & (kVectorWidth<T> - 1));
    vectors = use_vectors ? unsigned(count - head) / kVectorWidth<T> : 0;
    loose = count - vectors * kVectorWidth<T>;
  }

  __device__ int vector_start(int vector) const { return head + vector * kVectorWidth<T>; }
  __device__ int loose_element(int i) const { return i < head ? i : i + vectors * kVectorWidth<T>; }
};

}  // namespace trt_fuse

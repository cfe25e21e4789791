// Element types and the size arithmetic that host and device code share.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace trt_fuse {

enum class ElementType { kFloat32, kFloat16, kBFloat16, kInt32, kInt64, kFloat8 };

constexpr int kWarpSize = 32;
constexpr int kVectorBytes = 16;

__host__ __device__ constexpr int size_of(ElementType type) {
  if (type == ElementType::kInt64) return 8;
  if (type == ElementType::kFloat8) return 1;
  return type == ElementType::kFloat32 || type == ElementType::kInt32 ? 4 : 2;
}

constexpr int vector_width(ElementType type) { return kVectorBytes / size_of(type); }

template <class A, class B>
__host__ __device__ constexpr auto ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <class A, class B>
__host__ __device__ constexpr auto round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Gives a tensor's address its element type.
template <class T>
__host__ __device__ T* as(void* address) {
  return static_cast<T*>(address);
}

template <class T>
__host__ __device__ T const* as(void const* address) {
  return static_cast<T const*>(address);
}

// No alignment is promised for a workspace, so its size must allow for this.
inline void* aligned_workspace(void* workspace) {
  return reinterpret_cast<void*>(round_up(reinterpret_cast<uintptr_t>(workspace), kVectorBytes));
}

// Null counts as aligned, so an absent tensor never forces a slower path.
template <class... Pointers>
bool vector_aligned(Pointers... pointers) {
  return ((reinterpret_cast<uintptr_t>(pointers) % kVectorBytes == 0) && ...);
}

}  // namespace trt_fuse

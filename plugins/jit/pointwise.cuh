// Turns a function of one element of each input into three kernels, among which the plugin chooses
// at run time: for inputs of one shape, for broadcasts of whole vectors, and for anything else.
#pragma once

#include "prelude.cuh"
// After the integer types.
#include "pointwise_arguments.h"

namespace trt_fuse {

// One of a group's inputs or outputs.
template <int kPosition, class StoredType, class ComputedType>
struct Slot {
  static constexpr int kIndex = kPosition;
  using Stored = StoredType;
  using Computed = ComputedType;
};

template <class... Each>
struct Slots;

template <class S, int kWidth>
struct Elements {
  typename S::Stored items[kWidth];
};

// Held as whole words, so that a load doesn't stall the thread until its values are used.
template <class S, int kWidth>
struct Vector {
  using T = typename S::Stored;
  uint4 words[kWidth * sizeof(T) / 16];

  __device__ static Vector of(Elements<S, kWidth> const& elements) {
    return __builtin_bit_cast(Vector, elements);
  }

  __device__ void load(T const* source, bool repeated) {
    if (repeated) {
      Elements<S, kWidth> copies;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) copies.items[i] = *source;
      *this = of(copies);
    } else {
      *this = *reinterpret_cast<Vector const*>(source);
    }
  }

  __device__ void store(T* target) const { *reinterpret_cast<Vector*>(target) = *this; }
  __device__ T at(int i) const { return __builtin_bit_cast(Elements<S, kWidth>, *this).items[i]; }
};

template <class S>
struct Vector<S, 1> {
  using T = typename S::Stored;
  T value;

  __device__ static Vector of(Elements<S, 1> const& elements) { return {elements.items[0]}; }
  __device__ void load(T const* source, bool) { value = *source; }
  __device__ void store(T* target) const { *target = value; }
  __device__ T at(int) const { return value; }
};

template <class S>
struct Result {
  typename S::Computed value;
};

template <class Group, class = typename Group::Inputs, class = typename Group::Outputs>
struct Pointwise;

template <class Group, class... In, class... Out>
struct Pointwise<Group, Slots<In...>, Slots<Out...>> {
  static constexpr int kSizes = (sizeof(typename In::Stored) | ...) |  // each a power of two
                                (sizeof(typename Out::Stored) | ...);
  static constexpr int kVectorWidth = pointwise_width(kSizes & -kSizes);
  static constexpr int kInputBytes = (sizeof(typename In::Stored) + ...);
  template <int kWidth, bool kBroadcasts>
  static constexpr int kBatchOf = pointwise_batch(kWidth, kBroadcasts, kInputBytes);

  template <int kWidth>
  struct Loaded : Vector<In, kWidth>... {};
  template <int kWidth>
  struct Rounded : Elements<Out, kWidth>... {};
  struct Results : Result<Out>... {};

  template <int kWidth, bool kBroadcasts>
  __device__ static void run(PointwiseArguments const& args) {
    constexpr int kBatch = kBatchOf<kWidth, kBroadcasts>;
    constexpr int kStride = kPointwiseThreads * kWidth;
    int64_t const first = int64_t{blockIdx.x} * kBatch * kStride + threadIdx.x * kWidth;
    auto const is_whole = [&](int step) {
      return first + step * kStride + kWidth <= args.elements;
    };
#if __CUDA_ARCH__ >= 900  // the plugin lets this kernel start while the one before it still runs
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif

    Loaded<kWidth> loaded[kBatch];
#pragma unroll
    for (int step = 0; step < kBatch; ++step) {
      if (is_whole(step)) load<kBroadcasts>(loaded[step], args, first + step * kStride);
    }
#pragma unroll
    for (int step = 0; step < kBatch; ++step) {
      if (is_whole(step)) compute(loaded[step], args, first + step * kStride);
    }
    if constexpr (!kBroadcasts) {
      if (blockIdx.x > 0 || threadIdx.x >= args.elements % kWidth) return;
      Loaded<1> tail;
      load<false>(tail, args, args.elements - 1 - threadIdx.x);
      compute(tail, args, args.elements - 1 - threadIdx.x);
    }
  }

 private:
  template <bool kBroadcasts, int kWidth>
  __device__ __forceinline__ static void load(Loaded<kWidth>& loaded,
                                              PointwiseArguments const& args, int64_t element) {
    int64_t offsets[sizeof...(In)]{};
    if constexpr (kBroadcasts) {
#pragma unroll 1
      for (int index = 0; index < args.axes - 1; ++index) {
        auto const& axis = args.axis[index];
        uint32_t const low = element;
        int64_t const outer = args.elements < (int64_t{1} << 31)
                                  ? (__umulhi(low, axis.multiplier) + low) >> axis.shift
                                  : element / axis.extent;
        int64_t const inner = element - outer * axis.extent;
        ((offsets[In::kIndex] += inner * axis.strides[In::kIndex]), ...);
        element = outer;
      }
    }
    auto const& outermost = args.axis[kBroadcasts ? args.axes - 1 : 0];
    (static_cast<Vector<In, kWidth>&>(loaded).load(
         static_cast<typename In::Stored const*>(args.inputs[In::kIndex]) +
             (kBroadcasts ? offsets[In::kIndex] + element * outermost.strides[In::kIndex]
                          : element),
         kBroadcasts && args.axis[0].strides[In::kIndex] == 0),
     ...);
  }

  template <int kWidth>
  __device__ __forceinline__ static void compute(Loaded<kWidth> const& loaded,
                                                 PointwiseArguments const& args, int64_t element) {
    Rounded<kWidth> rounded;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      Results results;
      Group::apply(static_cast<Vector<In, kWidth> const&>(loaded).at(i)...,
                   static_cast<Result<Out>&>(results).value...);
      ((static_cast<Elements<Out, kWidth>&>(rounded).items[i] =
            static_cast<Result<Out>&>(results).value),
       ...);
    }
    (Vector<Out, kWidth>::of(rounded).store(
         static_cast<typename Out::Stored*>(args.outputs[Out::kIndex]) + element),
     ...);
  }
};

}  // namespace trt_fuse

#define TRT_FUSE_POINTWISE_KERNEL(name, Group, width, broadcasts)           \
  extern "C" __global__ void __launch_bounds__(trt_fuse::kPointwiseThreads) \
      name(__grid_constant__ trt_fuse::PointwiseArguments const args) {     \
    trt_fuse::Pointwise<Group>::run<width, broadcasts>(args);               \
  }

#define TRT_FUSE_POINTWISE_KERNELS(Group)                                                       \
  TRT_FUSE_POINTWISE_KERNEL(contiguous, Group, trt_fuse::Pointwise<Group>::kVectorWidth, false) \
  TRT_FUSE_POINTWISE_KERNEL(broadcast, Group, trt_fuse::Pointwise<Group>::kVectorWidth, true)   \
  TRT_FUSE_POINTWISE_KERNEL(general, Group, 1, true)

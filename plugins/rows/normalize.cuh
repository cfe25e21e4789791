// LayerNorm or RMSNorm over the last axis, between two hooks that an op supplies. A team of threads
// holds a row in registers, in FP32, so that nothing is read twice or written in between.
//
// Hooks are passed by value, and each thread calls seek(offsets, row_start) on its copy. Then, for
// N channels at a time:
//
//   Load:  Inputs<N> load<N>(channel)         only starts loads, so that many are in flight
//          Floats<N> combine(inputs, channel) gives the values to normalize
//          void store(values, channel)        may write those out
//   Store: Inputs<N> load<N>(channel)
//          void store(standardized values, inputs, channel)
#pragma once

#include "device/launch.cuh"
#include "device/moments.cuh"
#include "rows/launch_rule.h"
#include "rows/norm.h"
#include "rows/row_layout.h"

namespace trt_fuse::rows {

template <class Load, class Store>
__device__ int64_t seek_row(RowLayout const& layout, Load& load, Store& store) {
  int64_t const row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  int64_t offsets[Load::kOperands + Store::kOperands];
  layout.locate(row, offsets);  // past the last row, nothing is read or written
  load.seek(offsets, row * layout.channels);
  store.seek(offsets + Load::kOperands, row * layout.channels);
  return row;
}

// RMSNorm is LayerNorm about a centre of zero, with no mean left to subtract.
__device__ inline Moments about_zero(float squares) {
  return {.squares = reduce_team(Sums<1>{{squares}}).terms[0]};
}

template <class T, Norm kNorm, class Load, class Store>
__global__ void __launch_bounds__(kRowThreads)
    normalize_in_registers(__grid_constant__ RowLayout const layout, Load load, Store store,
                           float const inverse_channels, float const epsilon) {
  constexpr int kWidth = kVectorWidth<T>;
  constexpr int kGroups = Load::kValuesPerThread / kWidth;
  int64_t const row = seek_row(layout, load, store);
  HeldRows<float, 1, kGroups, kWidth> held(team_rank() * kWidth, team_size() * kWidth,
                                           row < layout.rows ? layout.channels : 0);
  auto& values = held.values[0];
  await_previous_kernel(load.x);

  typename Load::template Inputs<kWidth> inputs[kGroups]{};
  typename Store::template Inputs<kWidth> parameters[kGroups]{};
  held.for_groups([&](int group, int channel) {
    inputs[group] = load.template load<kWidth>(channel);
    if (Store::kLoadsEarly) parameters[group] = store.template load<kWidth>(channel);
  });
  held.for_groups([&](int group, int channel) {
    values[group] = load.combine(inputs[group], channel);
    load.store(values[group], channel);
  });

  Moments moments;
  if constexpr (kNorm == Norm::kLayer) {
    moments = held.centre(layout.channels).rows[0];
  } else {
    moments = about_zero(sum_of_squares(bit_cast<Floats<Load::kValuesPerThread>>(values)));
  }
  Standardizer const standardize(moments, inverse_channels, epsilon);
  held.for_groups([&](int group, int channel) {
    if (!Store::kLoadsEarly) parameters[group] = store.template load<kWidth>(channel);
#pragma unroll
    for (float& value : values[group].items) value = standardize(value);
    store.store(values[group], parameters[group], channel);
  });
}

// For any other row: the inputs are read again for each pass, an element at a time.
template <Norm kNorm, class Load, class Store>
__global__ void __launch_bounds__(kRowThreads)
    normalize_streamed(__grid_constant__ RowLayout const layout, Load load, Store store,
                       float const inverse_channels, float const epsilon) {
  int64_t const row = seek_row(layout, load, store);
  auto const for_channels = [&](auto visit) {
    if (row >= layout.rows) return;
#pragma unroll 2
    for (int channel = team_rank(); channel < layout.channels; channel += team_size()) {
      visit(channel, load.combine(load.template load<1>(channel), channel)[0]);
    }
  };
  await_previous_kernel();

  Moments moments;
  if constexpr (kNorm == Norm::kLayer) {
    moments = streamed_moments(for_channels, inverse_channels);
  } else {
    float squares = 0;
    for_channels([&](int, float value) { squares = fmaf(value, value, squares); });
    moments = about_zero(squares);
  }
  Standardizer const standardize(moments, inverse_channels, epsilon);
  for_channels([&](int channel, float value) {
    load.store(Floats<1>{value}, channel);
    store.store(Floats<1>{standardize(value - moments.centre)}, store.template load<1>(channel),
                channel);
  });
}

// The layout's operands are those of `load`, then those of `store`.
template <class T, Norm kNorm, class Load, class Store>
void normalize(RowLayout const& layout, ElementType type, Load const& load, Store const& store,
               float epsilon, cudaStream_t stream) {
  if (layout.rows == 0 || layout.channels == 0) return;
  RowPlan const plan = plan_rows(layout.rows, layout.channels, Load::kValuesPerThread, type,
                                 load.aligned() && store.aligned());
  launch(plan.in_registers ? normalize_in_registers<T, kNorm, Load, Store>
                           : normalize_streamed<kNorm, Load, Store>,
         plan.shape, stream, layout, load, store, 1.0f / layout.channels, epsilon);
}

}  // namespace trt_fuse::rows

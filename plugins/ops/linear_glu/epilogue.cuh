// A gated tile's left half holds values and its right half their gates, so a thread has both of
// each pair in its own registers. The half-width result goes on to Store.
#pragma once

#include "device/activations.cuh"
#include "gemm/fragment.cuh"
#include "ops/linear_glu/kernel.h"

namespace trt_fuse {

template <class T, int kColumns, class Store>
struct GluEpilogue {
  using Result = Fragment<kColumns / 2>;
  static constexpr bool kGated = true;

  Store store;
  LinearGluArguments args;

  struct Biases {
    Packed<T, 2> values[Result::kPairs], gates[Result::kPairs];
  };

  __device__ Biases before(TilePlace place) const {
    Biases biases{};
    if (!args.bias) return biases;
    load(biases.values, as<T>(args.bias), place.column);
    load(biases.gates, as<T>(args.gate_bias), place.column);
    return biases;
  }

  __device__ void finish(Fragment<kColumns>& sums, TilePlace place, Biases const& biases) const {
    Result result;
    auto const gate_with = [&](auto activation) {
#pragma unroll
      for (int pair = 0; pair < Result::kPairs; ++pair) {
        Floats<2> const bias = biases.values[pair].floats();
        Floats<2> const gate_bias = biases.gates[pair].floats();
#pragma unroll
        for (int half = 0; half < 2; ++half) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            float const gate = sums.at(half, Result::kPairs + pair, i) + gate_bias[i];
            result.at(half, pair, i) = (sums.at(half, pair, i) + bias[i]) * activation(gate);
          }
        }
      }
    };
    if (args.activation == GateActivation::kGelu) {
      gate_with([](float x) { return gelu(x); });
    } else if (args.activation == GateActivation::kTanhGelu) {
      gate_with([](float x) { return tanh_gelu(x); });
    } else {
      gate_with([](float x) { return silu(x); });
    }
    store.finish(result, place, store.before(place));
  }

 private:
  // Columns past the edge get some other column's bias, and are never stored.
  __device__ void load(Packed<T, 2> (&pairs)[Result::kPairs], T const* bias, int first) const {
    int const columns = args.product.columns;
    if (columns % 2 == 0 && reinterpret_cast<uintptr_t>(bias) % sizeof(pairs[0]) == 0) {
#pragma unroll
      for (int pair = 0; pair < Result::kPairs; ++pair) {
        pairs[pair] = Packed<T, 2>::load(bias + min(first + Result::column(pair), columns - 2));
      }
      return;
    }
#pragma unroll
    for (int pair = 0; pair < Result::kPairs; ++pair) {
      auto const at = [&](int i) {
        return bias[min(first + Result::column(pair) + i, columns - 1)];
      };
      pairs[pair] = bit_cast<Packed<T, 2>>(Array<T, 2>{at(0), at(1)});
    }
  }
};

}  // namespace trt_fuse

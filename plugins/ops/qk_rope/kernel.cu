// A team of threads takes one token: every head of its query and its key. A thread keeps to the
// same channels of several heads, so it loads their cosines and sines once. Each input is read once
// and each output written once, whatever their layouts.
#include "ops/qk_rope/kernel.h"

#include "device/activations.cuh"
#include "device/divisor.h"
#include "device/launch.cuh"
#include "device/team.cuh"
#include "ops/qk_rope/launch_rule.h"

namespace trt_fuse {
namespace {

using Arguments = QkRopeArguments;

template <int N>
struct Angles {
  Floats<N> cos, sin;
};

// A thread's share of one token: `count` neighbouring heads of its query, or of its key.
template <class T>
class Share {
 public:
  int side;
  int first_head;
  int heads;  // of the side

  __device__ Share(Arguments const& args, Divisor::Result place, int query_layers, int count)
      : side(threadIdx.z >= query_layers),
        first_head((threadIdx.z - side * query_layers) * count),
        heads(args.sides[side].heads),
        args_(args),
        sample_(place.quotient),
        token_(place.remainder),
        stream_(token_ >= args.first_tokens) {}

  // The start of a head, and the distance to the thread's next.
  struct Heads {
    T* first;
    int64_t step;
  };

  __device__ Heads input() const {
    return locate(args_.sides[side].inputs[stream_], token_ - stream_ * args_.first_tokens);
  }

  __device__ Heads output() const { return locate(args_.sides[side].output, token_); }

  template <int N>
  __device__ Floats<N> weights(int head, int channel) const {
    if (args_.norm == HeadNorm::kAllHeads) channel += head * args_.head_size;
    return floats_or<T, N>(args_.sides[side].weights[stream_], args_.weight_type, channel);
  }

  __device__ float inverse_rms(float squares, int spanned_heads) const {
    return rsqrtf(fmaf(squares, fast_reciprocal(spanned_heads * args_.head_size), args_.epsilon));
  }

  // Takes this thread's part of its side's squares. The whole block must call it.
  __device__ float inverse_rms_of_side(float squares) const {
    Floats<2> const totals = reduce_team(Sums<2>{{side ? 0 : squares, side ? squares : 0}}).terms;
    return inverse_rms(side ? totals[1] : totals[0], heads);
  }

  template <int N>
  __device__ Angles<N> angles(int channel) const {
    return args_.table_type == ElementType::kFloat32 ? angles_as<float, N>(channel)
                                                     : angles_as<T, N>(channel);
  }

 private:
  // Each branch starts both loads before it waits for either.
  template <class Table, int N>
  __device__ Angles<N> angles_as(int channel) const {
    int64_t const row = sample_ * args_.table_batch_stride + int64_t{token_} * args_.table_width;
    Table const* const cos = as<Table>(args_.cos) + row;
    Table const* const sin = as<Table>(args_.sin) + row;
    if (args_.table_width == args_.rotary_size || args_.rotation == Rotation::kHalves) {
      if (channel >= args_.table_width) channel -= args_.table_width;
      auto const cosines = Packed<Table, N>::load(cos + channel);
      auto const sines = Packed<Table, N>::load(sin + channel);
      return {cosines.floats(), sines.floats()};
    }
    auto const cosines = Packed<Table, (N + 1) / 2>::load(cos + channel / 2);
    auto const sines = Packed<Table, (N + 1) / 2>::load(sin + channel / 2);
    Angles<N> repeated;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      repeated.cos[i] = cosines.floats()[i / 2];
      repeated.sin[i] = sines.floats()[i / 2];
    }
    return repeated;
  }

  __device__ Heads locate(HeadTensor const& tensor, int token) const {
    return {as<T>(tensor.data) + sample_ * tensor.batch_stride + token * tensor.token_stride +
                first_head * tensor.head_stride,
            tensor.head_stride};
  }

  Arguments const& args_;
  int sample_, token_, stream_;
};

// The first channel of a pair becomes x cos - partner sin, and the second x cos + partner sin.
struct Pairing {
  int partner;
  bool is_first;

  __device__ Pairing(Arguments const& args, int channel) {
    int const half = args.rotary_size / 2;
    bool const interleaved = args.rotation == Rotation::kInterleaved;
    is_first = interleaved ? channel % 2 == 0 : channel < half;
    partner = channel + (is_first ? 1 : -1) * (interleaved ? 1 : half);
  }
};

// A head lies across the team's lanes, a vector in each.
template <class T, HeadNorm kNorm, bool kByHalves>
__global__ void __launch_bounds__(kQkRopeThreads)
    rotate_in_registers(__grid_constant__ Arguments const args, Divisor const tokens,
                        int const query_layers) {
  constexpr int kWidth = kVectorWidth<T>;
  uint32_t const token = blockIdx.x * blockDim.y + threadIdx.y;
  Share<T> const share(args, tokens.divide(token), query_layers, kHeadsPerThread);
  int const channel = threadIdx.x * kWidth;
  bool const active = token < args.batch * args.tokens && channel < args.head_size;
  bool const rotates = active && channel < args.rotary_size;
  int const end_head = active ? share.heads : 0;
  auto const head_of = [&](int slot) { return share.first_head + slot; };
  auto const input = share.input();
  T const* x = input.first + channel;
  await_previous_kernel();

  Packed<T> loaded[kHeadsPerThread]{};
#pragma unroll
  for (int slot = 0; slot < kHeadsPerThread; ++slot, x += input.step) {
    if (head_of(slot) < end_head) loaded[slot] = Packed<T>::load(x);
  }
  Angles<kWidth> angles{};
  if (rotates) angles = share.template angles<kWidth>(channel);
  Floats<kWidth> weights{};
  if (kNorm == HeadNorm::kPerHead && share.first_head < end_head) {
    weights = share.template weights<kWidth>(0, channel);
  }

  float scales[kHeadsPerThread];
  if constexpr (kNorm == HeadNorm::kPerHead) {
    Sums<kHeadsPerThread> squares;
#pragma unroll
    for (int slot = 0; slot < kHeadsPerThread; ++slot) {
      squares.terms[slot] = sum_of_squares(loaded[slot].floats());
    }
    squares = reduce_lanes(squares, blockDim.x);
#pragma unroll
    for (int slot = 0; slot < kHeadsPerThread; ++slot) {
      scales[slot] = share.inverse_rms(squares.terms[slot], 1);
    }
  } else if constexpr (kNorm == HeadNorm::kAllHeads) {
    float squares = 0;
#pragma unroll
    for (auto const& vector : loaded) squares += sum_of_squares(vector.floats());
    scales[0] = share.inverse_rms_of_side(squares);
  }

  Pairing const pairing(args, channel);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (kByHalves ? pairing.is_first : i % 2 == 0) angles.sin[i] = -angles.sin[i];
  }
  auto const output = share.output();
  T* y = output.first + channel;
#pragma unroll
  for (int slot = 0; slot < kHeadsPerThread; ++slot, y += output.step) {
    bool const exists = head_of(slot) < end_head;
    Floats<kWidth> values = loaded[slot].floats();
    if (kNorm == HeadNorm::kAllHeads && exists) {
      weights = share.template weights<kWidth>(head_of(slot), channel);
    }
    if constexpr (kNorm != HeadNorm::kNone) {
      float const scale = scales[kNorm == HeadNorm::kPerHead ? slot : 0];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = values[i] * scale * weights[i];
    }

#pragma unroll
    for (int i = 0; i < kWidth; i += 2) {
      Floats<2> partners{values[i + 1], values[i]};
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        float& value = values[i + j];
        if (kByHalves) partners[j] = __shfl_sync(~0u, value, pairing.partner / kWidth, blockDim.x);
        if (rotates) value = fmaf(partners[j], angles.sin[i + j], value * angles.cos[i + j]);
      }
    }
    if (exists) Packed<T>::rounded(values).store(y);
  }
}

// For any other token: a warp takes a head at a time, and reads an element whenever it needs it.
template <class T>
__global__ void rotate_streamed(__grid_constant__ Arguments const args, Divisor const tokens,
                                int const query_layers) {
  int const count = ceil_div(max(args.sides[0].heads, args.sides[1].heads), query_layers);
  Share<T> const share(args, tokens.divide(blockIdx.x), query_layers, count);
  auto const for_heads = [&](auto visit) {
    auto input = share.input(), output = share.output();
    for (int head = share.first_head; head < min(share.first_head + count, share.heads); ++head) {
      visit(head, input.first, output.first);
      input.first += input.step;
      output.first += output.step;
    }
  };
  auto const squares_of = [&](T const* x) {
    Sums<1> squares;
    for (int channel = threadIdx.x; channel < args.head_size; channel += kWarpSize) {
      squares.terms[0] = fmaf(x[channel], x[channel], squares.terms[0]);
    }
    return squares;
  };
  await_previous_kernel();

  float scale = 0;
  if (args.norm == HeadNorm::kAllHeads) {
    Sums<1> squares;
    for_heads([&](int, T const* x, T*) { squares.merge(squares_of(x)); });
    scale = share.inverse_rms_of_side(squares.terms[0]);
  }
  for_heads([&](int head, T const* x, T* y) {
    if (args.norm == HeadNorm::kPerHead) {
      scale = share.inverse_rms(reduce_lanes(squares_of(x), kWarpSize).terms[0], 1);
    }
    auto const normalized = [&](int channel) {
      if (args.norm == HeadNorm::kNone) return float(x[channel]);
      return float(x[channel]) * scale * share.template weights<1>(head, channel)[0];
    };
    for (int channel = threadIdx.x; channel < args.head_size; channel += kWarpSize) {
      float value = normalized(channel);
      if (channel < args.rotary_size) {
        Pairing const pairing(args, channel);
        float const partner = normalized(pairing.partner);
        auto const [cos, sin] = share.template angles<1>(channel);
        value = fmaf(pairing.is_first ? -partner : partner, sin[0], value * cos[0]);
      }
      y[channel] = T(value);
    }
  });
}

template <class T, bool kByHalves>
auto kernel_for(HeadNorm norm) {
  using enum HeadNorm;
  if (norm == kPerHead) return rotate_in_registers<T, kPerHead, kByHalves>;
  if (norm == kAllHeads) return rotate_in_registers<T, kAllHeads, kByHalves>;
  return rotate_in_registers<T, kNone, kByHalves>;
}

}  // namespace

void qk_rope(Arguments const& args, cudaStream_t stream) {
  if (args.batch == 0 || args.tokens == 0 || args.head_size == 0) return;
  if (args.sides[0].heads + args.sides[1].heads == 0) return;
  QkRopePlan const plan = plan_launch(args);
  with_float_type(args.type, [&]<class T>(T) {
    auto const kernel = !plan.in_registers                   ? rotate_streamed<T>
                        : args.rotation == Rotation::kHalves ? kernel_for<T, true>(args.norm)
                                                             : kernel_for<T, false>(args.norm);
    launch(kernel, plan.shape, stream, args, Divisor(args.tokens), plan.query_layers);
  });
}

}  // namespace trt_fuse

// A group is one contiguous run, and each vector lies within one channel.
#pragma once

#include "ops/groupnorm/slab.cuh"

namespace trt_fuse {

// Held as loaded: converting them would stall the thread before its other loads are on their way.
template <class T, class Parameter>
struct ChannelInputs {
  Parameter gamma, beta;
  T addend;

  ChannelInputs() = default;

  __device__ ChannelInputs(GroupNormArguments const& args, int image, int channel)
      : gamma(static_cast<Parameter const*>(args.gamma)[channel]),
        beta(static_cast<Parameter const*>(args.beta)[channel]),
        addend(0) {
    if (!args.addend) return;
    addend = static_cast<T const*>(args.addend)[int64_t{image} * args.addend_stride + channel];
  }
};

template <class T, class Parameter, int kWidth, int kBatch>
__global__ void __launch_bounds__(kGroupNormThreads, kGroupNormBlocksPerMultiprocessor)
    channels_first(GroupNormArguments const args, SlabLayout const layout, Phase const phase) {
  __builtin_assume(blockDim.x == kWarpSize && blockDim.y == 1);
  SlabPart const place(args, layout, phase);
  int const first_channel = place.slab * layout.channels_per_group.divisor;
  int64_t const start = (int64_t{place.image} * args.channels + first_channel) * args.pixels;
  int const begin = place.part * layout.part_length;
  int const end = min(begin + layout.part_length,
                      int(layout.channels_per_group.divisor * layout.vectors_per_row.divisor));
  T const* const x = static_cast<T const*>(args.x) + start;

  int batch_start = begin + team_rank();
  int const stride = kBatch * team_size();
  Packed<T, kWidth> batch[kBatch];
  ChannelInputs<T, Parameter> channels[kBatch];
  auto const for_batch = [&](auto visit) {
#pragma unroll
    for (int slot = 0; slot < kBatch; ++slot) {
      int const vector = batch_start + slot * team_size();
      if (vector < end) visit(slot, vector);
    }
  };
  auto const load_batch = [&] {
    for_batch([&](int slot, int vector) {
      batch[slot] = Packed<T, kWidth>::load(x + vector * kWidth);
      int const channel = first_channel + layout.vectors_per_row.divide(vector).quotient;
      channels[slot] = {args, place.image, channel};
    });
  };

  await_previous_kernel(x);
  if (!place.measures()) batch_start += max(end - 1 - batch_start, 0) / stride * stride;
  load_batch();
  Moments share;
  if (place.measures() && batch_start < end) {
    share.centre = sum_of(batch[0].floats()) / kWidth + float(channels[0].addend);
#pragma unroll 1
    for (;; batch_start += stride, load_batch()) {
      for_batch([&](int slot, int) {
        share.add(batch[slot].floats(), share.centre - float(channels[slot].addend));
      });
      if (batch_start + stride >= end) break;
    }
  }
  Moments const group = place.pool(share);
  if (!place.normalizes()) return;

  // Backwards: the last batch is still in registers, and those just before it in the cache.
  Standardizer const standardize(group, layout.inverse_group_size, args.epsilon);
#pragma unroll 1
  for (;; load_batch()) {
    for_batch([&](int slot, int vector) {
      auto const [gamma, beta, addend] = channels[slot];
      Affine const affine(group, standardize, gamma, beta, addend);
      Floats<kWidth> values = batch[slot].floats();
#pragma unroll
      for (float& value : values.items) value = affine(value);
      Packed<T, kWidth>::rounded(activated(values, args.activation))
          .store(static_cast<T*>(args.y) + start + vector * kWidth);
    });
    if ((batch_start -= stride) < begin) break;
  }
}

}  // namespace trt_fuse

// A team of threads holds a row's sum in registers, in FP32, so it is never read back.
#include "ops/add_layernorm/kernel.h"

#include "device/launch.cuh"
#include "device/moments.cuh"
#include "ops/add_layernorm/launch_rule.h"

namespace trt_fuse {
namespace {

using Arguments = AddLayerNormArguments;

template <class T, class Parameter>
__global__ void __launch_bounds__(kAddLayerNormThreads)
    normalize_held(Arguments const args, float const inverse_channels) {
  constexpr int kWidth = kVectorWidth<T>;
  constexpr int kGroups = kAddLayerNormChannels / kWidth;
  int64_t const row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  int64_t const start = row * args.channels;

  HeldRows<float, 1, kGroups, kWidth> held(team_rank() * kWidth, team_size() * kWidth,
                                           row < args.rows ? args.channels : 0);
  T const* const x = static_cast<T const*>(args.x) + start;
  await_previous_kernel(x);

  Packed<T> first[kGroups], second[kGroups], bias[kGroups]{};
  ScaleAndShift<Parameter, kWidth> parameters[kGroups];
  held.for_groups([&](int group, int channel) {
    first[group] = Packed<T>::load(x + channel);
    second[group] = Packed<T>::load(static_cast<T const*>(args.residual) + start + channel);
    if (args.bias) bias[group] = Packed<T>::load(static_cast<T const*>(args.bias) + channel);
    if (kWorthPreloading<Parameter>) parameters[group].load(args.gamma, args.beta, channel);
  });
  held.for_groups([&](int group, int channel) {
    Floats<kWidth>& sum = held.values[0][group];
    sum = first[group].floats() + second[group].floats();
    if (args.bias) sum = sum + bias[group].floats();
    if (args.sum) Packed<T>::rounded(sum).store(static_cast<T*>(args.sum) + start + channel);
  });

  Standardizer const standardize(held.centre(args.channels).rows[0], inverse_channels,
                                 args.epsilon);
  held.for_groups([&](int group, int channel) {
    if (!kWorthPreloading<Parameter>) parameters[group].load(args.gamma, args.beta, channel);
    auto const y = standardize(held.values[0][group], parameters[group]);
    Packed<T>::rounded(y).store(static_cast<T*>(args.normalized) + start + channel);
  });
}

// For any other row: the inputs are read three times, an element at a time.
template <class T>
__global__ void __launch_bounds__(kAddLayerNormThreads)
    normalize_streamed(Arguments const args, float const inverse_channels) {
  int64_t const row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  int64_t const start = row * args.channels;
  auto const for_channels = [&](auto visit) {
    if (row >= args.rows) return;
    for (int channel = team_rank(); channel < args.channels; channel += team_size()) {
      float const sum = float(static_cast<T const*>(args.x)[start + channel]) +
                        float(static_cast<T const*>(args.residual)[start + channel]);
      visit(channel, args.bias ? sum + float(static_cast<T const*>(args.bias)[channel]) : sum);
    }
  };

  await_previous_kernel();
  Moments const moments = streamed_moments(for_channels, inverse_channels);
  Standardizer const standardize(moments, inverse_channels, args.epsilon);
  for_channels([&](int channel, float sum) {
    static_cast<T*>(args.normalized)[start + channel] = T(fmaf(
        standardize(sum - moments.centre), float_or<T>(args.gamma, args.parameter_type, channel),
        float_or<T>(args.beta, args.parameter_type, channel)));
    if (args.sum) static_cast<T*>(args.sum)[start + channel] = T(sum);
  });
}

}  // namespace

void add_layernorm(Arguments const& args, cudaStream_t stream) {
  if (args.rows == 0 || args.channels == 0) return;
  AddLayerNormPlan const plan = plan_launch(args, current_gpu());
  with_float_type(args.type, [&]<class T>(T) {
    with_float_or<T>(args.parameter_type, [&]<class Parameter>(Parameter) {
      launch(plan.held ? normalize_held<T, Parameter> : normalize_streamed<T>, plan.shape, stream,
             args, 1.0f / args.channels);
    });
  });
}

}  // namespace trt_fuse

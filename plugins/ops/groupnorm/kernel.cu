// Two sweeps over x: one to measure each group and one to normalize it. Where a cluster of blocks
// can take a whole group they are one launch, and the second sweep comes from registers or cache.
// The addend and the activation cost no memory traffic.
#include "ops/groupnorm/kernel.h"

#include "device/launch.cuh"
#include "ops/groupnorm/channels_first.cuh"
#include "ops/groupnorm/channels_last.cuh"

namespace trt_fuse {
namespace {

template <class T, class Parameter>
auto kernel_for(GroupNormArguments const& args, Batch batch) {
  auto kernel = channels_first<T, Parameter, 1, kChannelsFirstSizes.back()>;
  if (args.channels_last) {
    if constexpr (sizeof(T) == 2) {
      with_one_of<kChannelsLastBatches>(batch, [&]<Batch kBatch>() {
        kernel = channels_last<T, Parameter, kBatch.width, kBatch.size>;
      });
    }
  } else if (batch.width > 1) {
    with_one_of<kChannelsFirstSizes>(batch.size, [&]<int kSize>() {
      kernel = channels_first<T, Parameter, kVectorWidth<T>, kSize>;
    });
  }
  return kernel;
}

}  // namespace

void groupnorm(GroupNormArguments args, cudaStream_t stream) {
  if (args.images == 0 || args.pixels == 0 || args.channels == 0) return;
  args.workspace = aligned_workspace(args.workspace);
  GroupNormPlan const plan = plan_launch(args, current_gpu());
  with_float_type(args.type, [&]<class T>(T) {
    with_float_or<T>(args.parameter_type, [&]<class Parameter>(Parameter) {
      auto const kernel = kernel_for<T, Parameter>(args, plan.batch);
      if (plan.one_launch)
        return launch(kernel, plan.shape, stream, args, plan.layout, Phase::kBoth);
      launch(kernel, plan.shape, stream, args, plan.layout, Phase::kMeasure);
      launch(kernel, plan.shape, stream, args, plan.layout, Phase::kNormalize);
    });
  });
}

}  // namespace trt_fuse

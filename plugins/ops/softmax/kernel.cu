// The kernels differ in how they walk through memory, and launch_rules/ chooses among them.
#include "ops/softmax/kernel.h"

#include "device/launch.cuh"
#include "ops/softmax/columns.cuh"
#include "ops/softmax/long_rows.cuh"
#include "ops/softmax/short_rows.cuh"

namespace trt_fuse {
namespace {

template <class T>
void launch_planned(SoftmaxArguments const& args, SoftmaxPlan const& plan, cudaStream_t stream) {
  switch (plan.walk) {
    case SoftmaxWalk::kLongRows:
      return with_one_of<kSoftmaxRowBatches>(plan.slots, [&]<int kBatch>() {
        launch(softmax_long_rows<T, kBatch>, plan.shape, stream, args);
      });
    case SoftmaxWalk::kShortRows:
      return with_one_of<kShortRowSlots>(plan.slots, [&]<int kSlots>() {
        launch(softmax_short_rows<T, kSlots>, plan.shape, stream, args, plan.tile_rows);
      });
    case SoftmaxWalk::kColumns:
      auto kernel = softmax_columns<T, 1, kColumnSlots>;
      if (plan.width > 1) kernel = softmax_columns<T, kColumnBytes / sizeof(T), kColumnSlots>;
      if (plan.slots == kFewClasses) kernel = softmax_columns<T, kVectorWidth<T>, kFewClasses>;
      return launch(kernel, plan.shape, stream, args);
  }
}

}  // namespace

void softmax(SoftmaxArguments const& args, cudaStream_t stream) {
  if (args.outer == 0 || args.classes == 0 || args.inner == 0) return;
  SoftmaxPlan const plan = plan_launch(args, current_gpu());
  with_float_type(args.type, [&]<class T>(T) { launch_planned<T>(args, plan, stream); });
}

}  // namespace trt_fuse

// The loss alone reads each logit once and writes nothing large. The kernels differ only in how
// they walk through memory; loss.cuh has the arithmetic, and launch_rules/ chooses among them.
#include "ops/softmax_cross_entropy/kernel.h"

#include "device/launch.cuh"
#include "ops/softmax_cross_entropy/columns.cuh"
#include "ops/softmax_cross_entropy/long_rows.cuh"
#include "ops/softmax_cross_entropy/pairs.cuh"
#include "ops/softmax_cross_entropy/short_rows.cuh"

namespace trt_fuse {
namespace {

using Arguments = CrossEntropyArguments;

// Probabilities with plain hard labels need one element of each row.
template <class Loss>
__global__ void labels_only(__grid_constant__ Arguments const args) {
  auto const* const probabilities = static_cast<typename Loss::Logit const*>(args.logits);
  Loss loss(args);
  await_previous_kernel();
  for (int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; row < args.rows();
       row += int64_t{gridDim.x} * blockDim.y) {
    int const label = HardLabels<1>(args, args.labels, row).decode(args);
    int64_t const element =
        (row / args.inner * args.classes + max(label, 0)) * args.inner + row % args.inner;
    loss.store_rows(row, Floats<1>{loss.finish({}, label, float(probabilities[element]))});
  }
  loss.store_block_totals();
}

// A second launch rather than an atomic counter: the workspace may be dirty, so a counter would
// need a launch of its own to clear it.
__global__ void add_block_totals(Totals const* blocks, int count, bool mean, float* loss) {
  await_previous_kernel();
  Totals totals;
  for (int block = block_rank(); block < count; block += block_size()) totals.merge(blocks[block]);
  totals = reduce_block(totals);
  if (block_rank() == 0) *loss = mean ? totals.loss / totals.weight : totals.loss;
}

template <class Loss>
void launch_planned(Arguments const& args, CrossEntropyPlan const& plan, cudaStream_t stream) {
  switch (plan.walk) {
    case Walk::kLongRows:
      return with_one_of<kRowBatches>(plan.row_batch, [&]<int kBatch>() {
        if constexpr (!Loss::kDense || kBatch == 2) {
          launch(long_rows<Loss, kBatch>, plan.shape, stream, args, plan.vectorized);
        }
      });
    case Walk::kShortRows:
      return launch(short_rows<Loss>, plan.shape, stream, args, plan.row_tile);
    case Walk::kPairs:
      if constexpr (!Loss::kDense) launch(pairs<Loss>, plan.shape, stream, args);
      return;
    case Walk::kColumns:
      return launch(plan.vectorized ? columns<Loss, kColumnWidth> : columns<Loss, 1>, plan.shape,
                    stream, args);
    case Walk::kLabelsOnly:
      if constexpr (!Loss::kDense) launch(labels_only<Loss>, plan.shape, stream, args);
  }
}

// Returns the number of totals left in the workspace.
int launch_rows(Arguments const& args, cudaStream_t stream) {
  CrossEntropyPlan const plan = plan_launch(args, current_gpu());
  with_float_type(args.type, [&]<class T>(T) {
    if (!args.dense()) return launch_planned<Loss<T, T, false>>(args, plan, stream);
    with_float_or<T>(args.label_type, [&]<class Target>(Target) {
      launch_planned<Loss<T, Target, true>>(args, plan, stream);
    });
  });
  return plan.shape.blocks / plan.shape.cluster_blocks;
}

}  // namespace

void softmax_cross_entropy(Arguments args, cudaStream_t stream) {
  args.workspace = aligned_workspace(args.workspace);
  reduce_block_totals(args, args.rows() > 0 ? launch_rows(args, stream) : 0, stream);
}

void reduce_block_totals(Arguments const& args, int blocks, cudaStream_t stream) {
  if (args.reduction == Reduction::kNone) return;
  launch(add_block_totals, plan_final_sum(blocks), stream,
         static_cast<Totals const*>(args.workspace), blocks, args.reduction == Reduction::kMean,
         args.loss);
}

}  // namespace trt_fuse

// The product leaves one number for each row of each tile. The log-sum-exp of those is the whole
// row's, so a second, small kernel finishes the loss as if they were its logits.
#include "ops/linear_cross_entropy/kernel.h"

#include "gemm/portable.cuh"
#include "ops/linear_cross_entropy/summarize.cuh"
#include "ops/softmax_cross_entropy/loss.cuh"

namespace trt_fuse {
namespace {

using Arguments = LinearCrossEntropyArguments;

constexpr BlockShape kFinishingBlock{.lanes = 1, .teams = kFinishedRows, .layers = 8};

template <class T>
__global__ void finish_rows(__grid_constant__ CrossEntropyArguments const args,
                            LogitSummaries const summaries, int const tiles) {
  constexpr int kBatch = 8;
  Loss<T, T, false> loss(args);
  int64_t const own_row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  int64_t const row = min(own_row, args.outer - 1);
  await_previous_kernel();

  OnlineSoftmax softmax;
  for (int first = team_rank(); first < tiles; first += kBatch * team_size()) {
    Floats<kBatch> log_sums;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      int const tile = first + i * team_size();
      log_sums[i] = tile < tiles ? summaries.log_sums[tile * args.outer + row] : -CUDART_INF_F;
    }
    softmax.add(log_sums);
  }
  softmax = reduce_team(softmax);
  if (team_rank() == 0 && own_row == row) {
    int const label = HardLabels<1>(args, args.labels, row).decode(args);
    float const picked = label >= 0 ? summaries.picked[row] : 0;
    loss.store_rows(row, Floats<1>{loss.finish(softmax, label, picked)});
  }
  loss.store_block_totals();
}

template <class T>
void summarize(Arguments const& args, LogitSummaries summaries, ProductPlan const& plan,
               cudaStream_t stream) {
  if constexpr (kHasHopperKernels) {
    if (plan.hopper) return summarize_on_hopper(args, summaries, plan, stream);
  }
  portable::launch_product<T, true>(args.product, plan, Summarize<T>{args, summaries}, stream);
}

}  // namespace

void linear_cross_entropy(Arguments args, cudaStream_t stream) {
  int const rows = args.product.rows, blocks = ceil_div(rows, kFinishedRows);
  args.loss.workspace = aligned_workspace(args.loss.workspace);
  if (rows > 0) {
    auto* const picked =
        reinterpret_cast<float*>(static_cast<Totals*>(args.loss.workspace) + blocks);
    LogitSummaries const summaries{.log_sums = picked + rows, .picked = picked};
    // The widest tile alone, since the workspace holds a number for each row of each tile.
    ProductPlan const plan =
        plan_launch(args.product, current_gpu(), std::span(kHopperTileWidths).last(1));
    with_float_type(args.product.type, [&]<class T>(T) {
      summarize<T>(args, summaries, plan, stream);
      launch(finish_rows<T>, {blocks, kFinishingBlock}, stream, args.loss, summaries,
             plan.order.column_tiles);
    });
  }
  reduce_block_totals(args.loss, blocks, stream);
}

}  // namespace trt_fuse

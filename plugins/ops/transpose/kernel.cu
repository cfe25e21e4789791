// Only an element's size matters here. launch_rules/ simplifies the axes and chooses the kernel.
#include "ops/transpose/kernel.h"

#include "device/launch.cuh"
#include "ops/transpose/gather.cuh"
#include "ops/transpose/planes.cuh"
#include "ops/transpose/tiles.cuh"

namespace trt_fuse {
namespace {

constexpr std::array kElementBytes{2, 4, 8, 16};

template <class T>
void launch_planned(T const* x, T* y, TransposePlan const& plan, cudaStream_t stream) {
  using enum TransposeWalk;
  auto const run = [&](auto kernel, auto const& layout) {
    launch(kernel, plan.shape, stream, x, y, layout);
  };
  if (plan.walk == kGather && !plan.vectorized) return run(gather_elements<T>, plan.sources);
  if (plan.walk == kVectorTiles) return run(transpose_vector_tiles<T>, plan.tiles);
  if constexpr (sizeof(T) < kVectorBytes) {
    if (plan.walk == kGather) return run(gather_vectors<T>, plan.sources);
    if (plan.walk == kElementTiles) {
      bool const tall = plan.tiles.tile_rows > kElementTileSide;
      return run(tall ? transpose_element_tiles<T, tall_tile_height(sizeof(T))>
                      : transpose_element_tiles<T, kElementTileSide>,
                 plan.tiles);
    }
    if (plan.walk == kInterleave) {
      return run(plan.vectorized ? interleave_planes<T, true> : interleave_planes<T, false>,
                 plan.tiles);
    }
    return run(plan.vectorized ? separate_planes<T, true> : separate_planes<T, false>, plan.tiles);
  } else {
    throw std::logic_error("the launch rules chose a kernel that was not compiled");
  }
}

}  // namespace

void transpose(TransposeArguments const& args, cudaStream_t stream) {
  if (args.elements() == 0) return;
  if (args.elements() > kMaxTransposeElements) {
    for (TransposeArguments const& half : halves_of(args)) transpose(half, stream);
    return;
  }
  TransposePlan const plan = plan_launch(args);
  with_one_of<kElementBytes>(plan.element_bytes, [&]<int kBytes>() {
    using T = Word<kBytes>;
    launch_planned(static_cast<T const*>(args.x), static_cast<T*>(args.y), plan, stream);
  });
}

}  // namespace trt_fuse

// The main loop for sm_90a. A block stays on its multiprocessor and takes tile after tile. One
// thread keeps a ring of stages filled by TMA, running on into the next tile during an epilogue,
// while two warpgroups each multiply 64 rows with wgmma. The blocks of a cluster need the same
// columns of b, so each loads its share for all.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <cute/tensor.hpp>

#include "device/arch.cuh"
#include "device/launch.cuh"
#include "gemm/fragment.cuh"
#include "gemm/tensor_map.h"

#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#error "This needs sm_90a."
#endif

namespace trt_fuse::hopper {

constexpr int kSliceDepth = kBoxColumns;
constexpr int kWarpgroupThreads = 4 * kWarpSize;
constexpr int kMultiplyingWarps = kTileRows / kFragmentRows;
constexpr int kRingBytes = 192 * 1024;
constexpr int kSwizzleBytes = 1024;  // the pattern's period, to which a box must be aligned

// For tiles of kColumns.
template <int kColumns>
struct Shared {
  using Box = uint16_t[kBoxColumns * kSliceDepth];
  static constexpr int kBoxesOfB = kColumns / kBoxColumns;
  static constexpr int kStages = kRingBytes / ((kTileRows + kColumns) * kSliceDepth * 2);

  uint16_t a[kStages][kTileRows * kSliceDepth];
  Box b[kStages][kBoxesOfB];
  uint16_t staging[kMultiplyingWarps][2][kFragmentRows * kBoxColumns];  // for an epilogue
  cutlass::arch::ClusterTransactionBarrier filled[kStages];
  cutlass::arch::ClusterBarrier emptied[kStages];

  __device__ static Shared& get() {
    extern __shared__ char bytes[];
    return *reinterpret_cast<Shared*>(bytes + -shared_address(bytes) % kSwizzleBytes);
  }
};

// A place in the ring. A barrier tells one lap from the next by its parity.
template <int kStages>
struct Cursor {
  int stage = 0;
  int parity = 0;

  __device__ void advance() {
    if (++stage < kStages) return;
    stage = 0;
    parity ^= 1;
  }
};

struct Operands {
  CUtensorMap a, b;
  TileOrder order;
  int slices;

  template <class Visitor>
  __device__ void for_tiles(Visitor visit) const {
#pragma unroll 1
    for (int tile = Cluster::index(); tile < order.count; tile += gridDim.x / Cluster::size()) {
      TilePlace place = order.place(tile);
      place.row += Cluster::rank() * kTileRows;
      visit(place);
    }
  }
};

template <bool kTransposed, class Shared>
__device__ void load_tiles(Operands const& operands, Shared& shared) {
  constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  int const blocks = Cluster::size();
  // Start at parity 1, so that the first wait returns at once.
  Cursor<Shared::kStages> cursor{.parity = 1};
  operands.for_tiles([&](TilePlace place) {
#pragma unroll 1
    for (int slice = 0; slice < operands.slices; ++slice, cursor.advance()) {
      int const k = slice * kSliceDepth, stage = cursor.stage;
      shared.emptied[stage].wait(cursor.parity);
      shared.filled[stage].arrive_and_expect_tx(sizeof(shared.a[0]) + sizeof(shared.b[0]));
      auto* const filled = reinterpret_cast<uint64_t*>(&shared.filled[stage]);
      cute::SM90_TMA_LOAD_3D::copy(&operands.a, filled, kHint, shared.a[stage], k, place.row,
                                   place.batch);
#pragma unroll 1
      for (int box = Cluster::rank(); box < Shared::kBoxesOfB; box += blocks) {
        int const column = place.column + box * kBoxColumns;
        int const inner = kTransposed ? k : column, outer = kTransposed ? column : k;
        void* const target = shared.b[stage][box];
        if (blocks == 1) {
          cute::SM90_TMA_LOAD_3D::copy(&operands.b, filled, kHint, target, inner, outer,
                                       place.batch);
        } else {
          cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&operands.b, filled, (1 << blocks) - 1, kHint,
                                                 target, inner, outer, place.batch);
        }
      }
    }
  });
}

// wgmma's view of the stages. TMA lays each box out as a column of CuTe's swizzled atoms.
template <class T, bool kTransposed, int kColumns>
struct Wgmma {
  using Major = cute::GMMA::Major;
  using Element = std::conditional_t<std::is_same_v<T, __half>, cute::half_t, cute::bfloat16_t>;
  static constexpr Major kMajorB = kTransposed ? Major::K : Major::MN;
  using AtomShape = cute::Shape<cute::_64, cute::Int<kColumns>, cute::Int<kSliceDepth>>;
  using Atom =
      decltype(cute::GMMA::ss_op_selector<Element, Element, float, AtomShape, Major::K, kMajorB>());
  using Mma = decltype(cute::make_tiled_mma(
      Atom{}, cute::Layout<cute::Shape<cute::_2, cute::_1, cute::_1>>{}));

  template <int kExtent, Major kMajor>
  __device__ static auto staged(void* stages) {
    using namespace cute;
    auto const start = make_smem_ptr(static_cast<Element*>(stages));
    Shape<Int<kExtent>, Int<kSliceDepth>, Int<Shared<kColumns>::kStages>> const shape;
    if constexpr (kMajor == Major::K) {
      return make_tensor(start, tile_to_shape(GMMA::Layout_K_SW128_Atom<Element>{}, shape));
    } else {
      return make_tensor(
          start, tile_to_shape(GMMA::Layout_MN_SW128_Atom<Element>{}, shape, Step<_2, _1, _3>{}));
    }
  }
};

template <class T, bool kTransposed, int kColumns, class Epilogue>
__device__ void multiply_tiles(Operands const& operands, Epilogue const& epilogue,
                               Shared<kColumns>& shared, int warp) {
  using View = Wgmma<T, kTransposed, kColumns>;
  using cute::_;
  typename View::Mma mma;
  auto const ours = mma.get_slice(warp / 4 * kWarpgroupThreads);
  auto const a =
      ours.partition_fragment_A(View::template staged<kTileRows, View::Major::K>(shared.a));
  auto const b =
      ours.partition_fragment_B(View::template staged<kColumns, View::kMajorB>(shared.b));
  Fragment<kColumns> fragment;
  using TileShape = cute::Shape<cute::Int<kTileRows>, cute::Int<kColumns>>;
  auto sums = cute::make_tensor(cute::make_rmem_ptr(fragment.values),
                                cute::partition_shape_C(mma, TileShape{}));
  auto const release = [&](int stage) {
    shared.emptied[stage].arrive(lane(), lane() < Cluster::size());
  };

  Cursor<Shared<kColumns>::kStages> cursor;
  operands.for_tiles([&](TilePlace place) {
    place.row += warp * kFragmentRows;
    auto const prepared = epilogue.before(place);
    mma.accumulate_ = cute::GMMA::ScaleOut::Zero;
    int previous = 0;
    cute::warpgroup_fence_operand(sums);
#pragma unroll 1
    for (int slice = 0; slice < operands.slices; ++slice, cursor.advance()) {
      shared.filled[cursor.stage].wait(cursor.parity);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < cute::size<2>(a); ++step) {
        cute::gemm(mma, a(_, _, step, cursor.stage), b(_, _, step, cursor.stage), sums);
        mma.accumulate_ = cute::GMMA::ScaleOut::One;
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();  // this slice stays in flight, so the tensor cores never idle
      if (slice > 0) release(previous);
      previous = cursor.stage;
    }
    cute::warpgroup_wait<0>();
    cute::warpgroup_fence_operand(sums);
    release(previous);
    epilogue.finish(fragment, place, prepared);
  });
}

template <class T, bool kTransposed, int kColumns, class Epilogue>
__global__ void __launch_bounds__(kHopperThreads, 1)
    multiply(__grid_constant__ Operands const operands, __grid_constant__ Epilogue const epilogue) {
  auto& shared = Shared<kColumns>::get();
  int const warp = __shfl_sync(~0u, threadIdx.y / kWarpSize, 0);  // now known to be uniform
  bool const loads = threadIdx.y == kMultiplyingWarps * kWarpSize;
  if (loads) {
    cute::prefetch_tma_descriptor(&operands.a);
    cute::prefetch_tma_descriptor(&operands.b);
    for (int stage = 0; stage < shared.kStages; ++stage) {
      shared.filled[stage].init(1);
      shared.emptied[stage].init(kMultiplyingWarps * Cluster::size());
    }
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();
  await_previous_kernel();

  if (warp < kMultiplyingWarps) {
    cutlass::arch::warpgroup_reg_alloc<232>();
    multiply_tiles<T, kTransposed>(operands, epilogue, shared, warp);
    cute::tma_store_wait<0>();  // an epilogue's stores read this block's shared memory
  } else {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (loads) load_tiles<kTransposed>(operands, shared);
    __syncwarp();
  }
  // No block may leave while another can still signal its barriers.
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

template <class T, bool kTransposed, int kColumns, class Epilogue>
void launch_product(Product const& product, ProductPlan const& plan, Epilogue const& epilogue,
                    cudaStream_t stream) {
  auto const [a, b, batches, rows, columns, depth, type, transposed] = product;
  Operands const operands{tensor_map(a, batches, rows, depth, kTileRows),
                          kTransposed ? tensor_map(b, batches, columns, depth, kBoxColumns)
                                      : tensor_map(b, batches, depth, columns, kSliceDepth),
                          plan.order, ceil_div(depth, kSliceDepth)};
  LaunchShape shape = plan.shape;
  shape.shared_bytes = sizeof(Shared<kColumns>) + kSwizzleBytes;
  launch(multiply<T, kTransposed, kColumns, Epilogue>, shape, stream, operands, epilogue);
}

// Calls visit(T{}) for FP16 or BF16.
template <class Visitor>
void with_16_bit_type(ElementType type, Visitor visit) {
  return type == ElementType::kFloat16 ? visit(__half{}) : visit(__nv_bfloat16{});
}

}  // namespace trt_fuse::hopper

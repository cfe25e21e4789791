// A team of threads holds a few neighbouring pixels in registers, so x is read once. A thread
// loads along the pixels and stores along the channels: the transpose is only a matter of which
// register goes where.
#include "ops/transpose_layernorm/kernel.h"

#include "device/block_copy.cuh"
#include "device/launch.cuh"
#include "device/moments.cuh"
#include "ops/transpose_layernorm/launch_rule.h"

namespace trt_fuse {
namespace {

using Arguments = TransposeLayerNormArguments;

// A block's part of one output. If rows are whole aligned vectors, threads store straight to it.
// If not, it is put together in shared memory and leaves as one run.
template <class T, bool kStaged>
class OutputTile {
 public:
  __device__ OutputTile(void* tensor, int64_t first_element, int staging_offset)
      : global_(static_cast<T*>(tensor) + first_element),
        target_(kStaged ? dynamic_shared<T>(staging_offset) + vector_phase(global_) : global_) {}

  template <int N>
  __device__ void store(int element, Floats<N> const& values) const {
    Packed<T, N>::rounded(values).store(target_ + element);
  }

  __device__ void flush(int count) const { copy_out(global_, target_, count); }

 private:
  T* global_;
  T* target_;
};

// A thread's loads of one group of kWidth channels, for kPixels pixels.
template <class T, int kPixels, int kWidth, bool kChannelsLast>
struct LoadedGroup {
  Packed<T, kChannelsLast ? kWidth : kPixels> runs[kChannelsLast ? 1 : kWidth];

  __device__ void load(T const* source, int64_t channel_stride) {
#pragma unroll
    for (auto& run : runs) {
      run = run.load(source);
      source += channel_stride;
    }
  }

  __device__ Floats<kWidth> of_pixel(int pixel) const {
    if constexpr (kChannelsLast) {
      return runs[0].floats();
    } else {
      Floats<kWidth> values;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = float(runs[i].elements()[pixel]);
      return values;
    }
  }
};

// nvcc can't take a ThreadTile as a kernel's template argument, so it comes in pieces.
template <class T, class Parameter, TileAccess kAccess, int kPixels, int kChannels, int kLanes,
          bool kPreloads>
__global__ void __launch_bounds__(
    ThreadTile{kAccess, kPixels, kChannels, kLanes, kPreloads}.max_block_threads())
    normalize_held(Arguments const args, TileLayout const layout) {
  constexpr bool kStaged = kAccess == TileAccess::kStaged;
  constexpr bool kClustered = kAccess == TileAccess::kClustered;
  constexpr bool kChannelsLast = kAccess == TileAccess::kChannelsLast;
  constexpr int kWidth = kStaged ? 1 : kVectorWidth<T>;
  constexpr int kGroups = kChannels / kWidth;
  using Held = HeldRows<T, kPixels, kGroups, kWidth>;
  if constexpr (kLanes > 0) __builtin_assume(blockDim.x == kLanes);

  auto const [image, tile] =
      layout.tiles_per_image.divide(kClustered ? Cluster::index() : blockIdx.x);
  int64_t const tile_start = int64_t{tile} * blockDim.y * kPixels;
  int const tile_pixels = min(int64_t{blockDim.y} * kPixels, args.pixels - tile_start);
  int const pixel = threadIdx.y * kPixels;
  int const block_start = kClustered ? Cluster::rank() * layout.block_channels : 0;
  int const block_end = min(block_start + layout.block_channels, args.channels);
  // Vectors interleave, so that a warp's stores are contiguous. Staged channels don't need to.
  int const first = block_start + team_rank() * (kStaged ? layout.thread_channels : kWidth);
  int const end = kStaged ? min(first + layout.thread_channels, block_end) : block_end;
  Held held(first, kStaged ? 1 : team_size() * kWidth, pixel < tile_pixels ? end : 0);

  int64_t const channel_stride = kChannelsLast ? 1 : layout.channel_stride;
  T const* const x = static_cast<T const*>(args.x) + image * layout.image_stride +
                     (tile_start + pixel) * layout.pixel_stride + first * channel_stride;
  int64_t const first_element = (image * args.pixels + tile_start) * args.channels;
  OutputTile<T, kStaged> const normalized(args.normalized, first_element, 0);
  OutputTile<T, kStaged> const transposed(args.transposed, first_element, layout.staging_bytes);
  ClusterReduction<typename Held::RowMoments, kClustered> const reduce_cluster;
  await_previous_kernel(x);

  // Every load is issued before any is used.
  LoadedGroup<T, kPixels, kWidth, kChannelsLast> loaded[kGroups]{};
  held.for_groups([&](int group, int) {
    loaded[group].load(x + group * held.step * channel_stride, channel_stride);
  });
  ScaleAndShift<Parameter, kWidth> parameters[kGroups];
  if constexpr (kPreloads) {
    held.for_groups([&](int group, int at) { parameters[group].load(args.gamma, args.beta, at); });
  }
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
#pragma unroll
    for (int row = 0; row < kPixels; ++row) held.values[row][group] = loaded[group].of_pixel(row);
  }
  if (args.transposed) {
    held.for_groups([&](int group, int at) {
#pragma unroll
      for (int row = 0; row < kPixels; ++row) {
        transposed.store((pixel + row) * args.channels + at, held.values[row][group]);
      }
    });
  }

  auto const own = held.centre(block_end - block_start);
  auto const all = reduce_cluster(own);
  Standardizer standardize[kPixels];
#pragma unroll
  for (int row = 0; row < kPixels; ++row) {
    Moments const moments = kClustered ? all.rows[row].about(own.rows[row].centre) : own.rows[row];
    standardize[row] = {moments, layout.inverse_channels, args.epsilon};
  }
  held.for_groups([&](int group, int at) {
    if constexpr (!kPreloads) parameters[group].load(args.gamma, args.beta, at);
#pragma unroll
    for (int row = 0; row < kPixels; ++row) {
      normalized.store((pixel + row) * args.channels + at,
                       standardize[row](held.values[row][group], parameters[group]));
    }
  });

  if constexpr (kStaged) {
    __syncthreads();
    normalized.flush(tile_pixels * args.channels);
    if (args.transposed) transposed.flush(tile_pixels * args.channels);
  }
}

// For more channels than a block's registers hold: x is read three times, an element at a time.
template <class T, class Parameter>
__global__ void __launch_bounds__(kMaxBlockThreads)
    normalize_streamed(Arguments const args, TileLayout const layout) {
  auto const [image, tile_in_image] = layout.tiles_per_image.divide(blockIdx.x);
  int64_t const pixel = int64_t{tile_in_image} * blockDim.y + threadIdx.y;
  T const* const x =
      static_cast<T const*>(args.x) + image * layout.image_stride + pixel * layout.pixel_stride;
  auto const for_channels = [&](auto visit) {
    if (pixel >= args.pixels) return;
    for (int channel = team_rank(); channel < args.channels; channel += team_size()) {
      visit(channel, x[channel * layout.channel_stride]);
    }
  };

  await_previous_kernel();
  Moments const moments = streamed_moments(for_channels, layout.inverse_channels);
  Standardizer const standardize(moments, layout.inverse_channels, args.epsilon);
  for_channels([&](int channel, T value) {
    int64_t const element = (image * args.pixels + pixel) * args.channels + channel;
    float const scale = static_cast<Parameter const*>(args.gamma)[channel];
    float const shift = static_cast<Parameter const*>(args.beta)[channel];
    static_cast<T*>(args.normalized)[element] =
        T(fmaf(standardize(float(value) - moments.centre), scale, shift));
    if (args.transposed) static_cast<T*>(args.transposed)[element] = value;
  });
}

template <class T, class Parameter>
void launch_planned(Arguments const& args, LayerNormPlan const& plan, cudaStream_t stream) {
  if (!plan.tile) {
    return launch(normalize_streamed<T, Parameter>, plan.shape, stream, args, plan.layout);
  }
  with_one_of<kThreadTiles>(*plan.tile, [&]<ThreadTile kTile>() {
    if constexpr (kTile.access != TileAccess::kChannelsLast || sizeof(T) == 2) {
      constexpr bool kPreloads = kTile.preloads && kWorthPreloading<Parameter>;
      auto const kernel = normalize_held<T, Parameter, kTile.access, kTile.pixels, kTile.channels,
                                         kTile.lanes, kPreloads>;
      launch(kernel, plan.shape, stream, args, plan.layout);
    }
  });
}

}  // namespace

void transpose_layernorm(Arguments args, cudaStream_t stream) {
  if (args.images == 0 || args.pixels == 0 || args.channels == 0) return;
  if (args.channels_last) {  // one image's pixels run on into the next's, so tiles may too
    args.pixels *= args.images;
    args.images = 1;
  }
  LayerNormPlan const plan = plan_launch(args, current_gpu());
  with_float_type(args.type, [&]<class T>(T) {
    with_float_or<T>(args.parameter_type, [&]<class Parameter>(Parameter) {
      launch_planned<T, Parameter>(args, plan, stream);
    });
  });
}

}  // namespace trt_fuse

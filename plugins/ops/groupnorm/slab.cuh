// What both layouts' kernels share: where a block is, how parts pool their moments, and the
// arithmetic for one channel.
#pragma once

#include "device/activations.cuh"
#include "device/moments.cuh"
#include "ops/groupnorm/launch_rule.h"

namespace trt_fuse {

enum class Phase { kMeasure, kNormalize, kBoth };

// A block's part of a slab. Each team of the block looks after one of the slab's groups.
class SlabPart {
 public:
  int image;
  int slab;  // within the image
  int part;

  __device__ SlabPart(GroupNormArguments const& args, SlabLayout const& layout, Phase phase)
      : phase_(phase), parts_(layout.parts.divisor) {
    // The second launch goes backwards, to start with what the first left in the cache.
    int const block = phase == Phase::kNormalize ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    // A cluster's blocks must be neighbours. Otherwise slabs are, so that they share DRAM's pages.
    bool const parts_first = phase == Phase::kBoth;
    auto const [rest, inner] = (parts_first ? layout.parts : layout.slabs_per_image).divide(block);
    auto const [index, outer] = (parts_first ? layout.slabs_per_image : layout.parts).divide(rest);
    image = index;
    slab = parts_first ? outer : inner;
    part = parts_first ? inner : outer;
    int64_t const all_slabs = int64_t{image} * layout.slabs_per_image.divisor + slab;
    partials_ = static_cast<WordsOf<WeightedMoments>*>(args.workspace) +
                (all_slabs * blockDim.y + threadIdx.y) * parts_;
  }

  __device__ bool measures() const { return phase_ != Phase::kNormalize; }
  __device__ bool normalizes() const { return phase_ != Phase::kMeasure; }

  // From this thread's share to its group's moments, if the block normalizes.
  __device__ Moments pool(WeightedMoments share) const {
    if (!measures()) share = stored_share();
    share = reduce_cluster_(share);
    if (!normalizes() && team_rank() == 0)
      partials_[part] = bit_cast<WordsOf<WeightedMoments>>(share);
    return share;
  }

 private:
  // Of the partial moments that the first launch left. Several loads are in flight at once.
  __device__ WeightedMoments stored_share() const {
    constexpr int kLoads = 3;
    WeightedMoments share;
#pragma unroll 1
    for (int first = team_rank(); first < parts_; first += kLoads * team_size()) {
      WordsOf<WeightedMoments> loaded[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        loaded[i] = partials_[min(first + i * team_size(), parts_ - 1)];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (first + i * team_size() < parts_) share.merge(bit_cast<WeightedMoments>(loaded[i]));
      }
    }
    return share;
  }

  Phase phase_;
  int parts_;
  WordsOf<WeightedMoments>* partials_;
  LayeredClusterReduction<WeightedMoments> reduce_cluster_;
};

// y = (x - centre) * scale + shift
struct Affine {
  float centre;
  float scale;
  float shift;

  Affine() = default;

  __device__ Affine(Moments const& group, Standardizer const& standardize, float gamma, float beta,
                    float addend)
      : centre(group.centre - addend),
        scale(standardize.scale * gamma),
        shift(fmaf(standardize.shift, gamma, beta)) {}

  __device__ float operator()(float x) const { return fmaf(x - centre, scale, shift); }
};

template <int N>
__device__ Floats<N> activated(Floats<N> values, Activation activation) {
  if (activation == Activation::kSilu) {
#pragma unroll
    for (float& value : values.items) value = silu(value);
  }
  return values;
}

}  // namespace trt_fuse

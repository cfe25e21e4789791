// A thread keeps to one column, kWidth channels of one group, and walks down the pixels. Threads
// lie as memory does, so a warp spans several groups; shared memory takes each thread's share of
// the moments to the team that pools that group's.
#pragma once

#include "ops/groupnorm/slab.cuh"

namespace trt_fuse {

// One thread's pixels of one column.
template <class T, class Parameter, int kWidth, int kBatch>
class Column {
 public:
  __device__ Column(GroupNormArguments const& args, SlabLayout const& layout, SlabPart const& place,
                    int row, int column)
      : args_(args),
        image_(place.image),
        channel_(place.slab * blockDim.y * layout.channels_per_group.divisor + column * kWidth) {
    int const pitch = round_up(args.channels, kVectorWidth<T>);
    int const first = place.part * layout.rows_per_pass + row;
    bool const reads =
        row < layout.rows_per_pass && channel_ < args.channels && first < args.pixels;
    pixels_ = reads ? layout.pixel_step.divide(args.pixels - 1 - first).quotient + 1 : 0;
    start_ = (image_ * args.pixels + first) * pitch + channel_;
    step_ = layout.pixel_step.divisor * pitch;
  }

  __device__ T const* x() const { return static_cast<T const*>(args_.x) + start_; }

  // measure() starts with the first batch, and normalize() with the last.
  __device__ void start_loads(bool to_measure) {
    batch_start_ = to_measure ? 0 : max(pixels_ - 1, 0) / kBatch * kBatch;
    load_batch();
    if (pixels_ == 0) return;
    gamma_ = gamma_.load(static_cast<Parameter const*>(args_.gamma) + channel_);
    beta_ = beta_.load(static_cast<Parameter const*>(args_.beta) + channel_);
    if (!args_.addend) return;
    addend_ = addend_.load(static_cast<T const*>(args_.addend) +
                           int64_t{image_} * args_.addend_stride + channel_);
  }

  __device__ Moments measure() {
    if (pixels_ == 0) return {};
    Floats<kWidth> offsets = addend_.floats();
    Moments share{.centre = mean_of_first_pixels() + sum_of(offsets) / kWidth};
#pragma unroll
    for (float& offset : offsets.items) offset -= share.centre;
#pragma unroll 1
    for (;; batch_start_ += kBatch, load_batch()) {
      for_batch([&](int slot) { share.add(batch_[slot].floats() + offsets, 0); });
      if (batch_start_ + kBatch >= pixels_) break;
    }
    share.count = float(pixels_) * kWidth;
    return share;
  }

  // Backwards: the last batch is still in registers, and those just before it in the cache.
  __device__ void normalize(Moments const& group, float inverse_group_size) {
    Standardizer const standardize(group, inverse_group_size, args_.epsilon);
    Affine affines[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      affines[i] = {group, standardize, gamma_.floats()[i], beta_.floats()[i], addend_.floats()[i]};
    }
    T* const y = static_cast<T*>(args_.y) + start_;
#pragma unroll 1
    for (;; load_batch()) {
      T* const batch_y = y + int64_t{batch_start_} * step_;
      for_batch([&](int slot) {
        Floats<kWidth> values = batch_[slot].floats();
#pragma unroll
        for (int i = 0; i < kWidth; ++i) values[i] = affines[i](values[i]);
        Packed<T, kWidth>::rounded(activated(values, args_.activation))
            .store(batch_y + int64_t{slot} * step_);
      });
      if ((batch_start_ -= kBatch) < 0) break;
    }
    if (channel_ + kWidth == args_.channels) clear_padding(y + kWidth);
  }

 private:
  template <class Visitor>
  __device__ void for_batch(Visitor visit) const {
    int const count = pixels_ - batch_start_;
#pragma unroll
    for (int slot = 0; slot < kBatch; ++slot) {
      if (slot < count) visit(slot);
    }
  }

  __device__ void load_batch() {
    T const* const batch_x = x() + int64_t{batch_start_} * step_;
    for_batch([&](int slot) { batch_[slot] = batch_[slot].load(batch_x + int64_t{slot} * step_); });
  }

  // Enough of them that an outlier doesn't make a poor centre.
  __device__ float mean_of_first_pixels() const {
    constexpr int kPixels = kBatch < 16 / kWidth ? kBatch : 16 / kWidth;
    float sum = 0;
    for_batch([&](int slot) {
      if (slot < kPixels) sum += sum_of(batch_[slot].floats());
    });
    return sum * fast_reciprocal(min(pixels_, kPixels) * kWidth);
  }

  __device__ void clear_padding(T* padding) const {
    int const count = -args_.channels & (kVectorWidth<T> - 1);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
#pragma unroll 1
      for (int pixel = 0; pixel < pixels_; ++pixel) padding[int64_t{pixel} * step_ + i] = T(0);
    }
  }

  GroupNormArguments const& args_;
  int image_, channel_;
  int pixels_, batch_start_;  // counting this thread's only
  int64_t start_;
  int step_;
  Packed<T, kWidth> batch_[kBatch];
  Packed<Parameter, kWidth> gamma_{}, beta_{};
  Packed<T, kWidth> addend_{};
};

template <class T, class Parameter, int kWidth, int kBatch>
__global__ void __launch_bounds__(kGroupNormThreads, kGroupNormBlocksPerMultiprocessor)
    channels_last(__grid_constant__ GroupNormArguments const args,
                  __grid_constant__ SlabLayout const layout, Phase const phase) {
  using Column = Column<T, Parameter, kWidth, kBatch>;
  __builtin_assume(blockDim.x == kWarpSize);
  __shared__ WordsOf<Moments> shares[kGroupNormThreads], groups[kGroupNormThreads / kWarpSize];
  SlabPart const place(args, layout, phase);
  auto const in_slab = layout.vectors_per_row.divide(block_rank());
  auto const [group, in_group] = layout.vectors_per_group.divide(in_slab.remainder);
  int const row = in_slab.quotient, columns = layout.vectors_per_group.divisor;
  Column column(args, layout, place, row, in_slab.remainder);

  // A group with more channels than the block has threads is a slab to itself.
  auto const for_further_columns = [&](bool to_measure, auto visit) {
    if constexpr (kWidth == 1) {
#pragma unroll 1
      for (int i = block_rank() + block_size(); i < columns; i += block_size()) {
        Column further(args, layout, place, 0, i);
        further.start_loads(to_measure);
        visit(further);
      }
    }
  };

  await_previous_kernel(column.x());
  column.start_loads(place.measures());
  WeightedMoments share;
  if (place.measures()) {
    share = column.measure();
    for_further_columns(true, [&](Column& further) { share.merge(further.measure()); });
    if (blockDim.y > 1) {
      int const rows = layout.rows_per_pass;
      if (row < rows) {
        shares[group * team_size() + row * columns + in_group] = bit_cast<WordsOf<Moments>>(share);
      }
      __syncthreads();
      share = team_rank() < rows * columns
                  ? bit_cast<WeightedMoments>(shares[threadIdx.y * team_size() + team_rank()])
                  : WeightedMoments{};
    }
  }
  Moments moments = place.pool(share);
  if (!place.normalizes()) return;

  if (blockDim.y > 1) {
    if (team_rank() == 0) groups[threadIdx.y] = bit_cast<WordsOf<Moments>>(moments);
    __syncthreads();
    moments = bit_cast<Moments>(groups[group]);
  }
  column.normalize(moments, layout.inverse_group_size);
  for_further_columns(
      false, [&](Column& further) { further.normalize(moments, layout.inverse_group_size); });
}

}  // namespace trt_fuse

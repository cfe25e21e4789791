// Mean and variance in FP32, without the cancellation of E[x^2] - E[x]^2.
#pragma once

#include "device/activations.cuh"
#include "device/team.cuh"

namespace trt_fuse {

// Sums of the distances from a centre. The centre is the mean of a good share of the values, so
// what is left to subtract from the squares is small beside them. The sum of the plain distances
// keeps the digits that a mean far above the deviation would lose.
struct Moments {
  float count = 0;
  float centre = 0;
  float distances = 0;
  float squares = 0;

  __device__ Moments about(float new_centre) const {
    float const gap = centre - new_centre;
    float const moved = fmaf(count, gap, distances);
    return {count, new_centre, moved, fmaf(gap, distances + moved, squares)};
  }

  // `origin` is where the centre lies among these values: the centre, less any offset they lack.
  template <int N>
  __device__ void add(Floats<N> values, float origin) {
#pragma unroll
    for (float& value : values.items) {
      value -= origin;
      squares = fmaf(value, value, squares);
    }
    distances += sum_of(values);
    count += N;
  }

  __device__ void merge(Moments const& other) {
    Moments const moved = other.about(centre);
    count += moved.count;
    distances += moved.distances;
    squares += moved.squares;
  }
};

// Merges shares of any sizes, empty ones too, by moving the centre to their common mean.
struct WeightedMoments : Moments {
  WeightedMoments() = default;

  __device__ WeightedMoments(Moments const& share) {
    float const mean_distance = share.distances * fast_reciprocal(fmaxf(share.count, 1));
    Moments::operator=(share.about(share.centre + mean_distance));
  }

  __device__ void merge(WeightedMoments const& other) {
    float const weight = other.count * fast_reciprocal(fmaxf(count + other.count, 1));
    Moments::operator=(about(fmaf(other.centre - centre, weight, centre)));
    Moments::merge(other);
  }
};

// No lane may have a larger share than the first. Its mean is then a good centre for them all, and
// about one centre moments simply add up.
__device__ inline WeightedMoments reduce_lanes(WeightedMoments const& share, int lanes) {
  Moments const moved = share.about(__shfl_sync(~0u, share.centre, 0, lanes));
  Floats<3> const total =
      reduce_lanes(Sums<3>{{moved.count, moved.distances, moved.squares}}, lanes).terms;
  return Moments{total[0], moved.centre, total[1], total[2]};
}

// Of a row that the team reads twice. for_each(visit) calls visit(index, value) on a thread's
// share.
template <class ForEach>
__device__ Moments streamed_moments(ForEach for_each, float inverse_count) {
  Sums<1> sum;
  for_each([&](int, float value) { sum.merge({{value}}); });
  Moments moments{.centre = reduce_team(sum).terms[0] * inverse_count};
  for_each([&](int, float value) { moments.merge({.count = 1, .centre = value}); });
  return reduce_team(moments);
}

// FP32 parameters would take more registers than hiding their latency is worth.
template <class Parameter>
constexpr bool kWorthPreloading = sizeof(Parameter) == 2;

template <class Parameter, int N>
struct ScaleAndShift {
  Packed<Parameter, N> gamma, beta;

  __device__ void load(void const* gammas, void const* betas, int channel) {
    gamma = gamma.load(static_cast<Parameter const*>(gammas) + channel);
    beta = beta.load(static_cast<Parameter const*>(betas) + channel);
  }
};

// Maps a value's distance from the centre to (value - mean) / sqrt(variance + epsilon).
struct Standardizer {
  float scale;
  float shift;

  Standardizer() = default;

  __device__ Standardizer(Moments const& moments, float inverse_count, float epsilon) {
    float const mean_distance = moments.distances * inverse_count;
    float const variance = fmaf(-mean_distance, mean_distance, moments.squares * inverse_count);
    scale = rsqrtf((variance < 0 ? 0 : variance) + epsilon);
    shift = -mean_distance * scale;
  }

  __device__ float operator()(float distance) const { return fmaf(distance, scale, shift); }

  template <class Parameter, int N>
  __device__ Floats<N> operator()(Floats<N> distances,
                                  ScaleAndShift<Parameter, N> const& by) const {
    Floats<N> const gamma = by.gamma.floats(), beta = by.beta.floats();
#pragma unroll
    for (int i = 0; i < N; ++i) distances[i] = fmaf((*this)(distances[i]), gamma[i], beta[i]);
    return distances;
  }
};

// A thread's part of kRows rows that its team holds in registers: the first `groups` of kGroups
// groups of kWidth values. The other groups must be zero.
template <class Stored, int kRows, int kGroups, int kWidth>
struct HeldRows {
  // Close 16-bit values add up exactly in FP32, so their distances follow from their sum.
  static constexpr bool kExactSums = sizeof(Stored) == 2;

  Floats<kWidth> values[kRows][kGroups]{};
  int first;  // the index in a row of the first group
  int step;
  int groups = 0;

  __device__ HeldRows(int first, int step, int end) : first(first), step(step) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) groups += first + group * step < end;
  }

  // Calls visit(group, its index in a row).
  template <class Visitor>
  __device__ void for_groups(Visitor visit) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group < groups) visit(group, first + group * step);
    }
  }

  struct RowMoments {
    Moments rows[kRows];

    __device__ void merge(RowMoments const& other) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) rows[row].merge(other.rows[row]);
    }
  };

  // Replaces each value by its distance from its row's centre. The team holds `count` of each row.
  __device__ RowMoments centre(float count) {
    Sums<kRows> sums;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      sums.terms[row] = sum_of(bit_cast<Floats<kGroups * kWidth>>(values[row]));
    }
    float const inverse_count = fast_reciprocal(count);
    sums = reduce_team(sums);
    Floats<kRows> centres;
#pragma unroll
    for (int row = 0; row < kRows; ++row) centres[row] = __fmul_rn(sums.terms[row], inverse_count);

    Sums<kExactSums ? kRows : 2 * kRows> spread;  // squares, then distances
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group >= groups) break;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
#pragma unroll
        for (float& value : values[row][group].items) {
          value -= centres[row];
          spread.terms[row] = fmaf(value, value, spread.terms[row]);
        }
        if constexpr (!kExactSums) spread.terms[kRows + row] += sum_of(values[row][group]);
      }
    }
    spread = reduce_team(spread);

    RowMoments moments;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float const distances =
          kExactSums ? fmaf(-count, centres[row], sums.terms[row]) : spread.terms[kRows + row];
      moments.rows[row] = {count, centres[row], distances, spread.terms[row]};
    }
    return moments;
  }
};

}  // namespace trt_fuse

// Each thread makes one vector of y, so neither half of x, nor the GELU, ever reaches memory.
#include "ops/geglu/kernel.h"

#include "device/activations.cuh"
#include "device/arch.cuh"
#include "device/divisor.h"
#include "device/launch.cuh"
#include "device/launch_sizes.h"
#include "device/vector.cuh"

namespace trt_fuse {
namespace {

template <class T, int kWidth>
__global__ void gate(T const* values, T const* gates, T* y, uint32_t vectors,
                     Divisor vectors_per_row, GeluApproximation approximation) {
  uint32_t const vector = blockIdx.x * blockDim.y + threadIdx.y;
  int64_t const row = vectors_per_row.divide(vector).quotient;
  int64_t const source = (vector + row * vectors_per_row.divisor) * kWidth;
  await_previous_kernel();
  if (vector >= vectors) return;

  auto const stored_gates = Packed<T, kWidth>::load(gates + source);
  Floats<kWidth> const factors = Packed<T, kWidth>::load(values + source).floats();
  Floats<kWidth> results = stored_gates.floats();
  if (approximation == GeluApproximation::kTanh) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) results[i] = factors[i] * tanh_gelu(results[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) results[i] = factors[i] * gelu(results[i]);
  }
  Packed<T, kWidth>::rounded(results).store(y + int64_t{vector} * kWidth);
}

// A launch numbers its vectors in 31 bits, so a huge tensor takes several.
template <class T, int kWidth>
void launch_rows(GeGluArguments const& args, cudaStream_t stream) {
  int const vectors_per_row = args.columns / kWidth;
  int64_t const rows_per_launch = (1 << 30) / vectors_per_row;
  int const threads = 2 * kSmallBlockThreads;
  for (int64_t row = 0; row < args.rows; row += rows_per_launch) {
    uint32_t const vectors = std::min(rows_per_launch, args.rows - row) * vectors_per_row;
    T const* const left = static_cast<T const*>(args.x) + 2 * row * args.columns;
    T const* const right = left + args.columns;
    launch(gate<T, kWidth>, {ceil_div(vectors, threads), {.teams = threads}}, stream,
           args.gate_first ? right : left, args.gate_first ? left : right,
           static_cast<T*>(args.y) + row * args.columns, vectors, Divisor(vectors_per_row),
           args.approximation);
  }
}

}  // namespace

void geglu(GeGluArguments const& args, cudaStream_t stream) {
  if (args.columns == 0) return;
  with_float_type(args.type, [&]<class T>(T) {
    bool const whole_vectors =
        args.columns % kVectorWidth<T> == 0 && vector_aligned(args.x, args.y);
    whole_vectors ? launch_rows<T, kVectorWidth<T>>(args, stream) : launch_rows<T, 1>(args, stream);
  });
}

}  // namespace trt_fuse

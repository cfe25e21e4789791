// The declaration that `matmul` and `bmm` share. TensorRT's parser looks an op up by its name
// alone, so neither can be called MatMul.
#pragma once

#include "ops/matmul/kernel.h"
#include "tensorrt/op.h"

namespace trt_fuse {

// a is (..., depth). b is one matrix or, batched, has a matrix for each of a's.
template <bool kBatched>
class MatMul final : public Op {
  bool transpose_b_ = false;

 public:
  char const* name() const override { return kBatched ? "BatchedMatMul" : "DenseMatMul"; }
  int kernel_revision() const override { return 3; }
  std::vector<Attribute> attributes() override { return {{"transpose_b", &transpose_b_}}; }
  int input_count() const override { return 2; }

  SymbolicShape output_shape(int, std::span<SymbolicShape const> inputs,
                             trt::IExprBuilder&) const override {
    check_ranks(inputs[0].size(), inputs[1].size());
    SymbolicShape shape = inputs[0];
    shape.back() = inputs[1].rbegin()[transpose_b_];
    return shape;
  }

  bool accepts_input(int index, Tensors const& inputs) const override {
    return inputs[index].is_float() && inputs[index].is_linear() &&
           inputs[index].type == inputs[0].type;
  }

  void check_shapes(Tensors const& inputs) const override {
    Shape const a = inputs[0].shape, b = inputs[1].shape;
    check_ranks(a.size(), b.size());
    require(may_match(a.last(1), b.last(2).subspan(transpose_b_, 1)), "the inner extents differ");
    require(may_match(a.first(b.size() - 2), b.first(b.size() - 2)), "the batch extents differ");
    require(!is_static(a) || (rows(a) <= kMaxAxisExtent && a.back() <= kMaxAxisExtent),
            "a matrix has at most 2^30 rows and columns");
    require(b.rbegin()[transpose_b_] <= kMaxAxisExtent,
            "a matrix has at most 2^30 rows and columns");
  }

  void launch(Tensors const& inputs, Tensors const& outputs, void*,
              cudaStream_t stream) const override {
    Tensor const a = inputs[0], b = inputs[1];
    Product const product{
        .a = a.data,
        .b = b.data,
        .batches = volume(b.shape.first(b.rank() - 2)),
        .rows = static_cast<int>(rows(a.shape)),
        .columns = static_cast<int>(outputs[0].shape.back()),
        .depth = static_cast<int>(a.shape.back()),
        .type = a.type,
        .b_transposed = transpose_b_,
    };
    matmul(product, outputs[0].data, stream);
  }

 private:
  static int64_t rows(Shape a) { return kBatched ? a.rbegin()[1] : volume(a.first(a.size() - 1)); }

  static void check_ranks(size_t a, size_t b) {
    if (kBatched) return require(a >= 3 && b == a, "both inputs must have the same 3 or more axes");
    require(a >= 2 && b == 2, "the first input must have 2 or more axes, and the second 2");
  }
};

}  // namespace trt_fuse

#include "tensorrt/op.h"

#include "ops/linear_glu/kernel.h"
#include "tensorrt/normalization.h"

namespace trt_fuse {
namespace {

// The inputs are X, one or two weights, and as many biases or none. Two weights are the value's and
// the gate's, and one holds them side by side. gate_first reverses either order.
class LinearGlu final : public Op {
  GateActivation activation_ = GateActivation::kGelu;
  int32_t weights_ = 1;
  bool gate_first_ = false;
  bool transpose_weight_ = false;  // it is (columns, depth)
  bool with_bias_ = false;

 public:
  char const* name() const override { return "LinearGLU"; }
  int kernel_revision() const override { return 2; }

  std::vector<Attribute> attributes() override {
    return {{"activation", Choice(&activation_, {"gelu", "gelu_tanh", "silu"})},
            {"weights", &weights_},
            {"gate_first", &gate_first_},
            {"transpose_weight", &transpose_weight_},
            {"with_bias", &with_bias_}};
  }

  void check_attributes() const override {
    require(weights_ == 1 || weights_ == 2, "weights must be 1 or 2");
  }

  int input_count() const override { return 1 + weights_ * (1 + with_bias_); }

  SymbolicShape output_shape(int, std::span<SymbolicShape const> inputs,
                             trt::IExprBuilder& builder) const override {
    check_ranks(inputs[0].size(), inputs[1].size());
    SymbolicShape shape = inputs[0];
    shape.back() = builder.operation(trt::DimensionOperation::kFLOOR_DIV, *inputs[1][column_axis()],
                                     *builder.constant(halves_per_weight()));
    return shape;
  }

  bool accepts_input(int index, Tensors const& inputs) const override {
    return accepts_like_first(index, inputs);
  }

  void check_shapes(Tensors const& inputs) const override {
    Shape const x = inputs[0].shape, weight = inputs[1].shape;
    check_ranks(x.size(), weight.size());
    require(may_match(inputs[weights_].shape, weight), "the two weights must have one shape");
    require(may_match(x.last(1), weight.subspan(!column_axis(), 1)), "the inner extents differ");
    int64_t const columns = weight[column_axis()];
    require(columns == kDynamic || columns % halves_per_weight() == 0,
            "a single weight must have an even number of columns");
    require(std::max({is_static(x) ? rows(x) : 0, x.back(), columns}) <= kMaxAxisExtent,
            "a matrix has at most 2^30 rows and columns");
    for (int index = 1 + weights_; index < input_count(); ++index) {
      require(may_match(inputs[index].shape, Shape(&columns, 1)),
              "a bias must have one value for each of its weight's columns");
    }
  }

  void launch(Tensors const& inputs, Tensors const& outputs, void*,
              cudaStream_t stream) const override {
    Tensor const x = inputs[0];
    int64_t const depth = x.shape.back(), columns = outputs[0].shape.back();
    // Half 0 or 1 of the weights or biases that start at input `first`.
    auto const half = [&](int first, int index, int64_t elements) -> void const* {
      if (weights_ == 2) return inputs[first + index].data;
      return static_cast<char const*>(inputs[first].data) + index * elements * size_of(x.type);
    };
    auto const weight = [&](int i) {
      return half(1, i, columns * (transpose_weight_ ? depth : 1));
    };
    auto const bias = [&](int i) { return with_bias_ ? half(1 + weights_, i, columns) : nullptr; };
    LinearGluArguments const arguments{
        .product = {.a = x.data,
                    .b = weight(gate_first_),
                    .batches = 1,
                    .rows = int(rows(x.shape)),
                    .columns = int(columns),
                    .depth = int(depth),
                    .type = x.type,
                    .b_transposed = transpose_weight_,
                    .gated = true,
                    .gate = weight(!gate_first_),
                    .side_by_side = weights_ == 1},
        .bias = bias(gate_first_),
        .gate_bias = bias(!gate_first_),
        .y = outputs[0].data,
        .activation = activation_,
    };
    linear_glu(arguments, stream);
  }

 private:
  int column_axis() const { return !transpose_weight_; }
  int halves_per_weight() const { return 2 / weights_; }
  static int64_t rows(Shape x) { return volume(x.first(x.size() - 1)); }

  static void check_ranks(size_t x, size_t weight) {
    require(x >= 1 && weight == 2, "X must have at least one axis, and a weight two");
  }
};

}  // namespace

std::unique_ptr<Op> make_linear_glu() { return std::make_unique<LinearGlu>(); }

}  // namespace trt_fuse

#include "tensorrt/op.h"

#include "ops/add_layernorm/kernel.h"
#include "tensorrt/broadcast.h"
#include "tensorrt/normalization.h"

namespace trt_fuse {
namespace {

class AddLayerNorm final : public Op {
  enum Input { kX, kResidual, kGamma, kBeta, kBias };

  float epsilon_ = 1e-5f;
  bool with_bias_ = false;
  bool output_sum_ = false;

 public:
  char const* name() const override { return "AddLayerNorm"; }
  int kernel_revision() const override { return 2; }

  std::vector<Attribute> attributes() override {
    return {{"epsilon", &epsilon_}, {"with_bias", &with_bias_}, {"output_sum", &output_sum_}};
  }

  void check_attributes() const override { check_epsilon(epsilon_); }
  int input_count() const override { return 4 + with_bias_; }
  int output_count() const override { return 1 + output_sum_; }

  SymbolicShape output_shape(int, std::span<SymbolicShape const> inputs,
                             trt::IExprBuilder& builder) const override {
    return broadcast_rows(inputs[kX], inputs[kResidual], builder);
  }

  bool accepts_input(int index, Tensors const& inputs) const override {
    if (index == kGamma || index == kBeta) return accepts_parameter(index, kGamma, inputs);
    return accepts_like_first(index, inputs);
  }

  void check_shapes(Tensors const& inputs) const override {
    Shape const x = inputs[kX].shape;
    require(x.size() >= 2, "X must have at least 2 axes");
    check_rows({x, inputs[kResidual].shape});
    check_parameters(x.back(), kGamma, inputs);
    require(!with_bias_ || may_match(inputs[kBias].shape, x.last(1)),
            "the bias must have one value for each channel");
  }

  void launch(Tensors const& inputs, Tensors const& outputs, void*,
              cudaStream_t stream) const override {
    Tensor const x = inputs[kX];
    AddLayerNormArguments const arguments{
        .layout = RowLayout(outputs[0].shape, {x.shape, inputs[kResidual].shape}),
        .x = x.data,
        .residual = inputs[kResidual].data,
        .bias = inputs.data_or_null(kBias),
        .gamma = inputs[kGamma].data,
        .beta = inputs[kBeta].data,
        .normalized = outputs[0].data,
        .sum = outputs.data_or_null(1),
        .epsilon = epsilon_,
        .type = x.type,
        .parameter_type = inputs[kGamma].type,
    };
    add_layernorm(arguments, stream);
  }
};

}  // namespace

std::unique_ptr<Op> make_add_layernorm() { return std::make_unique<AddLayerNorm>(); }

}  // namespace trt_fuse

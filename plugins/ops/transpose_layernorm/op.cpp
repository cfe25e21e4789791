#include "tensorrt/op.h"

#include <algorithm>

#include "ops/transpose_layernorm/kernel.h"
#include "tensorrt/normalization.h"

namespace trt_fuse {
namespace {

class TransposeLayerNorm final : public Op {
  enum Input { kX, kGamma, kBeta };

  float epsilon_ = 1e-5f;
  bool output_transposed_ = false;

 public:
  char const* name() const override { return "TransposeLayerNorm"; }
  int kernel_revision() const override { return 2; }

  std::vector<Attribute> attributes() override {
    return {{"epsilon", &epsilon_}, {"output_transposed", &output_transposed_}};
  }

  void check_attributes() const override { check_epsilon(epsilon_); }
  int input_count() const override { return 3; }
  int output_count() const override { return 1 + output_transposed_; }

  SymbolicShape output_shape(int, std::span<SymbolicShape const> inputs,
                             trt::IExprBuilder&) const override {
    SymbolicShape shape = inputs[kX];
    require(shape.size() >= 3, "X must have at least 3 axes");
    std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
    return shape;
  }

  bool accepts_input(int index, Tensors const& inputs) const override {
    if (index != kX) return accepts_parameter(index, kGamma, inputs);
    return inputs[kX].is_linear() ? inputs[kX].is_float() : may_be_hwc8(inputs[kX]);
  }

  void check_shapes(Tensors const& inputs) const override {
    require(inputs[kX].rank() >= 3, "X must have at least 3 axes");
    check_parameters(unpadded_channels(kGamma, inputs), kGamma, inputs);
  }

  void launch(Tensors const& inputs, Tensors const& outputs, void*,
              cudaStream_t stream) const override {
    Tensor const x = inputs[kX];
    TransposeLayerNormArguments const arguments{
        .x = x.data,
        .gamma = inputs[kGamma].data,
        .beta = inputs[kBeta].data,
        .normalized = outputs[0].data,
        .transposed = outputs.data_or_null(1),
        .images = x.shape[0],
        .pixels = volume(x.shape.subspan(2)),
        .channels = static_cast<int>(unpadded_channels(kGamma, inputs)),
        .epsilon = epsilon_,
        .type = x.type,
        .parameter_type = inputs[kGamma].type,
        .channels_last = !x.is_linear(),
    };
    transpose_layernorm(arguments, stream);
  }
};

}  // namespace

std::unique_ptr<Op> make_transpose_layernorm() { return std::make_unique<TransposeLayerNorm>(); }

}  // namespace trt_fuse

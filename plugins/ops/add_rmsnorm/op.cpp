#include "tensorrt/op.h"

#include "ops/add_rmsnorm/kernel.h"
#include "tensorrt/broadcast.h"
#include "tensorrt/normalization.h"

namespace trt_fuse {
namespace {

class AddRmsNorm final : public Op {
  enum Input { kX, kResidual, kGamma };

  float epsilon_ = 1e-5f;
  bool output_sum_ = false;

 public:
  char const* name() const override { return "AddRMSNorm"; }
  int kernel_revision() const override { return 1; }

  std::vector<Attribute> attributes() override {
    return {{"epsilon", &epsilon_}, {"output_sum", &output_sum_}};
  }

  void check_attributes() const override { check_epsilon(epsilon_); }
  int input_count() const override { return 3; }
  int output_count() const override { return 1 + output_sum_; }

  SymbolicShape output_shape(int, std::span<SymbolicShape const> inputs,
                             trt::IExprBuilder& builder) const override {
    return broadcast_rows(inputs[kX], inputs[kResidual], builder);
  }

  bool accepts_input(int index, Tensors const& inputs) const override {
    if (index == kGamma) return accepts_parameter(index, kGamma, inputs);
    return accepts_like_first(index, inputs);
  }

  void check_shapes(Tensors const& inputs) const override {
    check_rows({inputs[kX].shape, inputs[kResidual].shape});
    require(may_match(inputs[kGamma].shape, inputs[kX].shape.last(1)),
            "gamma must have one value for each channel");
  }

  void launch(Tensors const& inputs, Tensors const& outputs, void*,
              cudaStream_t stream) const override {
    Tensor const x = inputs[kX], residual = inputs[kResidual];
    AddRmsNormArguments const arguments{
        .layout = RowLayout(outputs[0].shape, {x.shape, residual.shape}),
        .x = x.data,
        .residual = residual.data,
        .gamma = inputs[kGamma].data,
        .normalized = outputs[0].data,
        .sum = outputs.data_or_null(1),
        .epsilon = epsilon_,
        .type = x.type,
        .parameter_type = inputs[kGamma].type,
    };
    add_rmsnorm(arguments, stream);
  }
};

}  // namespace

std::unique_ptr<Op> make_add_rmsnorm() { return std::make_unique<AddRmsNorm>(); }

}  // namespace trt_fuse

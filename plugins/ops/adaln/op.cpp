#include "tensorrt/op.h"

#include <numeric>

#include "device/gpu.h"
#include "ops/adaln/kernel.h"
#include "tensorrt/broadcast.h"
#include "tensorrt/normalization.h"

namespace trt_fuse {
namespace {

class AdaLn final : public Op {
  // The node's inputs are those of these that are present, in this order.
  enum Operand { kX, kBranch, kGate, kGamma, kBeta, kScale, kShift, kOperands };

  Norm norm_ = Norm::kLayer;
  float epsilon_ = 1e-5f;
  bool present_[kOperands] = {true};
  bool output_sum_ = false;
  float fp8_scale_ = 0;

 public:
  char const* name() const override { return "AdaLN"; }
  int kernel_revision() const override { return 1; }

  std::vector<Attribute> attributes() override {
    return {{"norm", Choice(&norm_, {"layer", "rms"})},
            {"epsilon", &epsilon_},
            {"with_branch", &present_[kBranch]},
            {"with_gate", &present_[kGate]},
            {"with_gamma", &present_[kGamma]},
            {"with_beta", &present_[kBeta]},
            {"with_scale", &present_[kScale]},
            {"with_shift", &present_[kShift]},
            {"output_sum", &output_sum_},
            {"fp8_scale", &fp8_scale_}};
  }

  void check_attributes() const override {
    check_epsilon(epsilon_);
    require(present_[kBranch] || !(present_[kGate] || output_sum_),
            "with_gate and output_sum need with_branch");
    require(fp8_scale_ == 0 || (std::isnormal(fp8_scale_) && fp8_scale_ > 0),
            "fp8_scale must be 0, or a positive normal number");
  }

  int input_count() const override { return position(kOperands); }
  int output_count() const override { return 1 + output_sum_; }

  ElementType output_type(int index, std::span<ElementType const> inputs) const override {
    return index == 0 && fp8_scale_ ? ElementType::kFloat8 : inputs[kX];
  }

  SymbolicShape output_shape(int index, std::span<SymbolicShape const> inputs,
                             trt::IExprBuilder& builder) const override {
    SymbolicShape shape = inputs[kX];
    for (Operand const operand : {kBranch, kGate, kScale, kShift}) {
      bool const counts = present_[operand] && (index == 0 || operand <= kGate);
      if (counts) shape = broadcast_rows(shape, inputs[position(operand)], builder);
    }
    return shape;
  }

  bool accepts_input(int index, Tensors const& inputs) const override {
    if (index < position(kGate)) return accepts_like_first(index, inputs);
    bool const is_parameter = index >= position(kGamma) && index < position(kScale);
    return accepts_parameter(index, is_parameter ? position(kGamma) : first_modulation(), inputs);
  }

  void check_shapes(Tensors const& inputs) const override {
    auto const shape = [&](Operand operand) { return tensor(operand, inputs).shape; };
    check_rows({shape(kX), shape(kBranch), shape(kGate), shape(kScale), shape(kShift)});
    for (Operand const operand : {kGamma, kBeta}) {
      require(!present_[operand] || may_match(shape(operand), shape(kX).last(1)),
              "gamma and beta must have one value for each channel");
    }
  }

  void prepare_gpu() const override {
    require(!fp8_scale_ || current_gpu().code_arch >= 89,
            "an FP8 result needs a GPU, and a library built for it, of sm_89 or newer");
  }

  void launch(Tensors const& inputs, Tensors const& outputs, void*,
              cudaStream_t stream) const override {
    prepare_gpu();  // older code would leave the result unwritten
    auto const in = [&](Operand operand) { return tensor(operand, inputs); };
    AdaLnArguments const arguments{
        .layout = RowLayout(outputs[0].shape, {in(kX).shape, in(kBranch).shape, in(kGate).shape,
                                               output_sum_ ? outputs[1].shape : Shape(),
                                               in(kScale).shape, in(kShift).shape}),
        .x = in(kX).data,
        .branch = in(kBranch).data,
        .gate = in(kGate).data,
        .gamma = in(kGamma).data,
        .beta = in(kBeta).data,
        .scale = in(kScale).data,
        .shift = in(kShift).data,
        .modulated = outputs[0].data,
        .sum = outputs.data_or_null(1),
        .norm = norm_,
        .epsilon = epsilon_,
        .fp8_scale = fp8_scale_,
        .type = in(kX).type,
        .parameter_type = in(present_[kGamma] ? kGamma : kBeta).type,
        .modulation_type = in(present_[kGate]    ? kGate
                              : present_[kScale] ? kScale
                                                 : kShift)
                               .type,
    };
    require(!output_sum_ || arguments.layout.rows > 0 || volume(outputs[1].shape) == 0,
            "scale and shift may be empty only if the sum is");
    adaln(arguments, stream);
  }

 private:
  int position(Operand operand) const { return std::accumulate(present_, present_ + operand, 0); }
  int first_modulation() const { return position(present_[kGate] ? kGate : kScale); }

  // One that is absent has X's type, no axes and no data.
  Tensor tensor(Operand operand, Tensors const& inputs) const {
    return present_[operand] ? inputs[position(operand)] : Tensor{.type = inputs[kX].type};
  }
};

}  // namespace

std::unique_ptr<Op> make_adaln() { return std::make_unique<AdaLn>(); }

}  // namespace trt_fuse

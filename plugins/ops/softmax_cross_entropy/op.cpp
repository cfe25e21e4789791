#include "tensorrt/op.h"

#include "ops/softmax_cross_entropy/kernel.h"

namespace trt_fuse {
namespace {

class SoftmaxCrossEntropy final : public Op {
  enum Input { kLogits, kLabels, kWeights };

  CrossEntropyOptions options_;
  int32_t axis_ = 1;
  bool weighted_ = false;

 public:
  char const* name() const override { return "SoftmaxCrossEntropy"; }
  int kernel_revision() const override { return 2; }

  std::vector<Attribute> attributes() override {
    return {{"axis", &axis_},
            {"weighted", &weighted_},
            {"reduction", Choice(&options_.reduction, {"none", "sum", "mean"})},
            {"ignore_index", &options_.ignore_index},
            {"label_smoothing", &options_.label_smoothing},
            {"from_probabilities", &options_.from_probabilities},
            {"extra_output", Choice(&options_.extra_output, {"none", "softmax", "log_softmax"})}};
  }

  void check_attributes() const override {
    require(options_.label_smoothing >= 0 && options_.label_smoothing <= 1,
            "label_smoothing must be from 0 to 1");
    require(!options_.from_probabilities || output_count() == 1,
            "from_probabilities rules out an extra_output");
  }

  int input_count() const override { return 2 + weighted_; }
  int output_count() const override { return options_.extra_output == ExtraOutput::kNone ? 1 : 2; }

  ElementType output_type(int index, std::span<ElementType const> inputs) const override {
    return index == 0 ? ElementType::kFloat32 : inputs[kLogits];
  }

  SymbolicShape output_shape(int index, std::span<SymbolicShape const> inputs,
                             trt::IExprBuilder& builder) const override {
    if (index == 1) return inputs[kLogits];
    if (options_.reduction != Reduction::kNone) return {builder.constant(1)};
    SymbolicShape shape = inputs[kLogits];
    shape.erase(shape.begin() + resolve_axis(axis_, shape.size()));
    return shape;
  }

  bool accepts_input(int index, Tensors const& inputs) const override {
    Tensor const input = inputs[index];
    if (!input.is_linear()) return false;
    if (index == kLogits) return input.is_float();
    if (index == kLabels && input.rank() < inputs[kLogits].rank()) return !input.is_float();
    return input.is_fp32_or(inputs[kLogits].type);
  }

  void check_shapes(Tensors const& inputs) const override {
    Shape const logits = inputs[kLogits].shape;
    Tensor const labels = inputs[kLabels];
    require(logits.size() >= 2, "the logits must have at least 2 axes");
    int const axis = resolve_axis(axis_, logits.size());
    require(logits[axis] != 0 && logits[axis] <= kMaxAxisExtent, "there must be 1 to 2^30 classes");
    require(may_match(labels.shape, logits, labels.is_float() ? kNoAxis : axis),
            "soft labels must have the logits' shape, and hard labels that less the class axis");
    require(!weighted_ || may_match(inputs[kWeights].shape, logits.subspan(axis, 1)),
            "the weights must have one value for each class");
  }

  size_t workspace_bytes(Tensors const& inputs) const override {
    if (options_.reduction == Reduction::kNone) return 0;
    Shape const logits = inputs[kLogits].shape;
    return reduction_workspace_bytes(volume(logits.first(resolve_axis(axis_, logits.size()))));
  }

  void launch(Tensors const& inputs, Tensors const& outputs, void* workspace,
              cudaStream_t stream) const override {
    Tensor const logits = inputs[kLogits];
    int const axis = resolve_axis(axis_, logits.rank());
    CrossEntropyArguments arguments{options_};
    arguments.logits = logits.data;
    arguments.labels = inputs[kLabels].data;
    arguments.weights = inputs.data_or_null(kWeights);
    arguments.loss = static_cast<float*>(outputs[0].data);
    arguments.extra = outputs.data_or_null(1);
    arguments.workspace = workspace;
    arguments.outer = volume(logits.shape.first(axis));
    arguments.classes = logits.shape[axis];
    arguments.inner = volume(logits.shape.subspan(axis + 1));
    arguments.type = logits.type;
    arguments.label_type = inputs[kLabels].type;
    arguments.weight_type = inputs[weighted_ ? kWeights : kLogits].type;
    softmax_cross_entropy(arguments, stream);
  }
};

}  // namespace

std::unique_ptr<Op> make_softmax_cross_entropy() { return std::make_unique<SoftmaxCrossEntropy>(); }

}  // namespace trt_fuse

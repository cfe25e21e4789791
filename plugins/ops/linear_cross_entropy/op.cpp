#include "tensorrt/op.h"

#include "ops/linear_cross_entropy/kernel.h"

namespace trt_fuse {
namespace {

class LinearCrossEntropy final : public Op {
  enum Input { kX, kWeight, kLabels, kBias };

  CrossEntropyOptions options_;
  bool with_bias_ = false;

 public:
  char const* name() const override { return "LinearCrossEntropy"; }
  int kernel_revision() const override { return 2; }

  std::vector<Attribute> attributes() override {
    return {{"with_bias", &with_bias_},
            {"reduction", Choice(&options_.reduction, {"none", "sum", "mean"})},
            {"ignore_index", &options_.ignore_index}};
  }

  int input_count() const override { return 3 + with_bias_; }
  ElementType output_type(int, std::span<ElementType const>) const override {
    return ElementType::kFloat32;
  }

  SymbolicShape output_shape(int, std::span<SymbolicShape const> inputs,
                             trt::IExprBuilder& builder) const override {
    if (options_.reduction != Reduction::kNone) return {builder.constant(1)};
    return {inputs[kX].begin(), inputs[kX].begin() + resolve_axis(-1, inputs[kX].size())};
  }

  bool accepts_input(int index, Tensors const& inputs) const override {
    Tensor const input = inputs[index];
    if (index == kLabels) return input.is_linear() && !input.is_float();
    return input.is_linear() && input.is_float() && input.type == inputs[kX].type;
  }

  void check_shapes(Tensors const& inputs) const override {
    Shape const x = inputs[kX].shape, weight = inputs[kWeight].shape,
                labels = inputs[kLabels].shape;
    require(x.size() >= 2 && weight.size() == 2 && may_match(x.last(1), weight.last(1)),
            "x must be (..., hidden) with 2 or more axes, and the weight (classes, hidden)");
    require(weight[0] != 0 && weight[0] <= kMaxAxisExtent, "there must be 1 to 2^30 classes");
    require(may_match(labels, x.first(x.size() - 1)),
            "the labels must have x's shape less its last axis");
    require(!with_bias_ || may_match(inputs[kBias].shape, weight.first(1)),
            "the bias must have one value for each class");
    require(x.back() <= kMaxAxisExtent && (!is_static(labels) || volume(labels) <= kMaxAxisExtent),
            "x has at most 2^30 rows and columns");
  }

  size_t workspace_bytes(Tensors const& inputs) const override {
    return linear_cross_entropy_workspace_bytes(volume(inputs[kLabels].shape),
                                                inputs[kWeight].shape[0]);
  }

  void launch(Tensors const& inputs, Tensors const& outputs, void* workspace,
              cudaStream_t stream) const override {
    Tensor const x = inputs[kX], weight = inputs[kWeight], labels = inputs[kLabels];
    Product const product{
        .a = x.data,
        .b = weight.data,
        .batches = 1,
        .rows = static_cast<int>(volume(labels.shape)),
        .columns = static_cast<int>(weight.shape[0]),
        .depth = static_cast<int>(weight.shape[1]),
        .type = x.type,
        .b_transposed = true,
    };
    CrossEntropyArguments loss{options_};
    loss.labels = labels.data;
    loss.loss = static_cast<float*>(outputs[0].data);
    loss.workspace = workspace;
    loss.outer = product.rows;
    loss.inner = 1;
    loss.classes = product.columns;
    loss.label_type = labels.type;
    linear_cross_entropy({product, inputs.data_or_null(kBias), loss}, stream);
  }
};

}  // namespace

std::unique_ptr<Op> make_linear_cross_entropy() { return std::make_unique<LinearCrossEntropy>(); }

}  // namespace trt_fuse

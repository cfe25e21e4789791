#include "tensorrt/op.h"

#include "ops/geglu/kernel.h"

namespace trt_fuse {
namespace {

class GeGlu final : public Op {
  GeluApproximation approximation_ = GeluApproximation::kNone;
  bool gate_first_ = false;

 public:
  char const* name() const override { return "GeGLU"; }
  int kernel_revision() const override { return 1; }

  std::vector<Attribute> attributes() override {
    return {{"approximate", Choice(&approximation_, {"none", "tanh"})},
            {"gate_first", &gate_first_}};
  }

  int input_count() const override { return 1; }

  SymbolicShape output_shape(int, std::span<SymbolicShape const> inputs,
                             trt::IExprBuilder& builder) const override {
    SymbolicShape shape = inputs[0];
    auto& last = shape[resolve_axis(-1, shape.size())];
    last = builder.operation(trt::DimensionOperation::kFLOOR_DIV, *last, *builder.constant(2));
    return shape;
  }

  bool accepts_input(int, Tensors const& inputs) const override {
    return inputs[0].is_float() && inputs[0].is_linear();
  }

  void check_shapes(Tensors const& inputs) const override {
    int64_t const last = inputs[0].shape[resolve_axis(-1, inputs[0].rank())];
    require(last == kDynamic || (last % 2 == 0 && last <= kMaxAxisExtent),
            "the last axis must be even, and at most 2^30");
  }

  void launch(Tensors const& inputs, Tensors const& outputs, void*,
              cudaStream_t stream) const override {
    Tensor const x = inputs[0];
    GeGluArguments const arguments{
        .x = x.data,
        .y = outputs[0].data,
        .rows = volume(x.shape.first(x.rank() - 1)),
        .columns = static_cast<int>(x.shape.back() / 2),
        .type = x.type,
        .approximation = approximation_,
        .gate_first = gate_first_,
    };
    geglu(arguments, stream);
  }
};

}  // namespace

std::unique_ptr<Op> make_geglu() { return std::make_unique<GeGlu>(); }

}  // namespace trt_fuse

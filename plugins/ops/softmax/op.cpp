// TensorRT's parser looks an op up by its name alone, so this can't be called Softmax.
#include "tensorrt/op.h"

#include <cmath>

#include "ops/softmax/kernel.h"

namespace trt_fuse {
namespace {

class AxisSoftmax final : public Op {
  int32_t axis_ = -1;
  bool log_ = false;
  float scale_ = 1;

 public:
  char const* name() const override { return "AxisSoftmax"; }
  int kernel_revision() const override { return 1; }

  std::vector<Attribute> attributes() override {
    return {{"axis", &axis_}, {"log", &log_}, {"scale", &scale_}};
  }

  void check_attributes() const override { require(std::isfinite(scale_), "scale must be finite"); }
  int input_count() const override { return 1; }

  bool accepts_input(int, Tensors const& inputs) const override {
    return inputs[0].is_float() && inputs[0].is_linear();
  }

  void check_shapes(Tensors const& inputs) const override {
    require(inputs[0].shape[resolve_axis(axis_, inputs[0].rank())] <= kMaxAxisExtent,
            "the axis may have at most 2^30 values");
  }

  void launch(Tensors const& inputs, Tensors const& outputs, void*,
              cudaStream_t stream) const override {
    Tensor const x = inputs[0];
    int const axis = resolve_axis(axis_, x.rank());
    SoftmaxArguments const arguments{
        .x = x.data,
        .y = outputs[0].data,
        .outer = volume(x.shape.first(axis)),
        .inner = volume(x.shape.subspan(axis + 1)),
        .classes = static_cast<int>(x.shape[axis]),
        .type = x.type,
        .scale = scale_,
        .log = log_,
    };
    softmax(arguments, stream);
  }
};

}  // namespace

std::unique_ptr<Op> make_softmax() { return std::make_unique<AxisSoftmax>(); }

}  // namespace trt_fuse

#include <algorithm>

#include "jit/plugin/convention.h"
#include "jit/plugin/formula.h"
#include "jit/plugin/text.h"
#include "tensorrt/op.h"

namespace trt_fuse {
namespace {

constexpr int kMaxTensors = 32;

// A kernel's Tensor of any rank is the start of this.
struct TensorArgument {
  void* data;
  int64_t shape[trt::Dims::MAX_DIMS];
};

using Formulas = std::vector<Formula>;

Formulas formulas_of(std::string_view list, std::span<int const> ranks) {
  Formulas formulas;
  for (std::string_view const item : items_of(list, ',')) formulas.emplace_back(item, ranks);
  return formulas;
}

class TensorConvention final : public Convention {
 public:
  TensorConvention(TensorCall const& call, std::span<int const> ranks, int outputs)
      : function_(call.function), launch_(formulas_of(call.launch, ranks)) {
    for (std::string_view const shape : split(call.output_shapes, ';')) {
      output_shapes_.push_back(formulas_of(shape, ranks));
    }
    for (std::string_view const pair : items_of(call.requirements, ';')) {
      require(requirements_.emplace_back(formulas_of(pair, ranks)).size() == 2,
              "a requirement must be two formulas");
    }
    require(!function_.empty(), "attribute 'function' must name the kernel");
    require(launch_.size() == 3, "attribute 'launch' must be three formulas");
    require(std::ssize(output_shapes_) == outputs, "each output needs one shape");
    require(ranks.size() + outputs <= kMaxTensors, "a kernel has at most 32 tensors");
  }

  std::vector<std::string> functions() const override { return {function_}; }

  SymbolicShape output_shape(int index, std::span<SymbolicShape const> inputs,
                             trt::IExprBuilder& builder) const override {
    SymbolicShape shape;
    for (Formula const& extent : output_shapes_[index]) {
      shape.push_back(extent.expression(inputs, builder));
    }
    return shape;
  }

  void check_shapes(Tensors const& inputs) const override {
    for (Formulas const& pair : requirements_) {
      auto const left = pair[0].value(inputs), right = pair[1].value(inputs);
      if (!left || !right || left == right) continue;
      throw std::invalid_argument(function_ + " requires two sizes to be equal, and they are " +
                                  std::to_string(*left) + " and " + std::to_string(*right));
    }
    for (Formulas const& shape : output_shapes_) {
      for (Formula const& extent : shape) {
        require(extent.value(inputs).value_or(0) >= 0, "an output's extent is negative");
      }
    }
  }

  void launch(Code const& code, Tensors const& inputs, Tensors const& outputs,
              cudaStream_t stream) const override {
    TensorArgument arguments[kMaxTensors]{};
    void* pointers[kMaxTensors];
    bool writes = false;
    for (int i = 0; i < inputs.size() + outputs.size(); ++i) {
      Tensor const tensor = i < inputs.size() ? inputs[i] : outputs[i - inputs.size()];
      writes |= i >= inputs.size() && volume(tensor.shape) > 0;
      arguments[i].data = tensor.data;
      std::ranges::copy(tensor.shape, arguments[i].shape);
      pointers[i] = &arguments[i];
    }
    if (!writes) return;
    auto const size = [&](int index) { return launch_[index].value(inputs).value(); };
    code.launch({.function = 0, .blocks = size(0), .threads = size(1), .shared_bytes = size(2)},
                pointers, stream);
  }

 private:
  std::string function_;
  Formulas launch_;
  std::vector<Formulas> output_shapes_;
  std::vector<Formulas> requirements_;
};

}  // namespace

std::unique_ptr<Convention> make_tensor_convention(TensorCall const& call,
                                                   std::span<int const> input_ranks, int outputs) {
  return std::make_unique<TensorConvention>(call, input_ranks, outputs);
}

}  // namespace trt_fuse

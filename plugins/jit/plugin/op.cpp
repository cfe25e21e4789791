// Carries a kernel that was compiled for the model, so that its engine needs no compiler to run.
#include "tensorrt/op.h"

#include <algorithm>

#include "jit/plugin/convention.h"
#include "jit/plugin/text.h"

namespace trt_fuse {
namespace {

ElementType type_named(std::string_view name) {
  // In ElementType's order.
  constexpr std::string_view kNames[] = {"float32", "float16", "bfloat16", "int32", "int64"};
  auto const* const found = std::ranges::find(kNames, name);
  require(found != std::end(kNames), "a tensor's type is unknown");
  return static_cast<ElementType>(found - kNames);
}

class CompiledKernel final : public Op {
  enum class Kind { kPointwise, kTensors } kind_ = Kind::kPointwise;
  std::string inputs_;   // as "float16:3,int64:1": the type and rank of each
  std::string outputs_;  // as "float16,float32"
  TensorCall call_;
  std::string target_, cubin_, ptx_;

  std::vector<ElementType> input_types_, output_types_;
  std::vector<int> ranks_;
  std::unique_ptr<Convention> convention_;
  std::optional<Code> code_;

 public:
  char const* name() const override { return "CompiledKernel"; }
  int kernel_revision() const override { return 1; }

  std::vector<Attribute> attributes() override {
    return {{"convention", Choice(&kind_, {"pointwise", "tensors"})},
            {"inputs", &inputs_},
            {"outputs", &outputs_},
            {"function", &call_.function},
            {"output_shapes", &call_.output_shapes},
            {"launch", &call_.launch},
            {"requirements", &call_.requirements},
            {"target", &target_},
            {"cubin", &cubin_},
            {"ptx", &ptx_}};
  }

  void interpret_attributes() override {
    require(!cubin_.empty(), "the node carries no code; write the model with `trt-fuse fuse`");
    for (std::string_view const input : split(inputs_, ',')) {
      auto const parts = split(input, ':');
      require(parts.size() == 2, "each input needs a type and a rank");
      input_types_.push_back(type_named(parts[0]));
      ranks_.push_back(integer_in(parts[1], 0, trt::Dims::MAX_DIMS));
    }
    for (std::string_view const type : split(outputs_, ','))
      output_types_.push_back(type_named(type));
    convention_ = kind_ == Kind::kPointwise
                      ? make_pointwise_convention(input_count(), output_count())
                      : make_tensor_convention(call_, ranks_, output_count());
    code_.emplace(integer_in(target_, 75, 9999), cubin_, ptx_, convention_->functions());
  }

  int input_count() const override { return input_types_.size(); }
  int output_count() const override { return output_types_.size(); }
  ElementType output_type(int index, std::span<ElementType const>) const override {
    return output_types_[index];
  }

  SymbolicShape output_shape(int index, std::span<SymbolicShape const> inputs,
                             trt::IExprBuilder& builder) const override {
    for (int i = 0; i < input_count(); ++i) require_rank(i, inputs[i].size());
    return convention_->output_shape(index, inputs, builder);
  }

  bool accepts_input(int index, Tensors const& inputs) const override {
    return inputs[index].type == input_types_[index] && inputs[index].is_linear();
  }

  void check_shapes(Tensors const& inputs) const override {
    for (int i = 0; i < input_count(); ++i) require_rank(i, inputs[i].rank());
    convention_->check_shapes(inputs);
  }

  void prepare_gpu() const override { code_->load(); }

  void launch(Tensors const& inputs, Tensors const& outputs, void*,
              cudaStream_t stream) const override {
    convention_->launch(*code_, inputs, outputs, stream);
  }

 private:
  void require_rank(int input, int rank) const {
    require(rank == ranks_[input], "an input's rank is not the one that the kernel was made for");
  }
};

}  // namespace

std::unique_ptr<Op> make_compiled_kernel() { return std::make_unique<CompiledKernel>(); }

}  // namespace trt_fuse

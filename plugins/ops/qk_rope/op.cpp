#include "ops/qk_rope/inputs.h"

namespace trt_fuse {
namespace {

class QkRope final : public QkInputs {
  Layout output_layout_ = Layout::kBshd;

 public:
  char const* name() const override { return "QKRoPE"; }
  int kernel_revision() const override { return 1; }

  std::vector<Attribute> attributes() override {
    std::vector<Attribute> all = QkInputs::attributes();
    all.push_back({"output_layout", Choice(&output_layout_, {"bshd", "bhsd"})});
    return all;
  }

  int output_count() const override { return 2; }

  SymbolicShape output_shape(int side, std::span<SymbolicShape const> inputs,
                             trt::IExprBuilder& builder) const override {
    SymbolicShape shape = joined_shape(side, inputs, builder);
    if (output_layout_ == Layout::kBhsd) std::swap(shape[1], shape[2]);
    return shape;
  }

  void launch(Tensors const& inputs, Tensors const& outputs, void*,
              cudaStream_t stream) const override {
    auto const arguments = [&](int side) {
      QkRopeArguments args = arguments_for(side, inputs);
      args.sides[0].output = strided(outputs[side], {output_layout_}, args.head_size);
      return args;
    };
    QkRopeArguments queries = arguments(0);
    QkRopeArguments const keys = arguments(1);
    bool const same_tokens = queries.batch == keys.batch && queries.tokens == keys.tokens &&
                             queries.first_tokens == keys.first_tokens;
    if (same_tokens) queries.sides[1] = keys.sides[0];
    qk_rope(queries, stream);
    if (!same_tokens) qk_rope(keys, stream);
  }
};

}  // namespace

std::unique_ptr<Op> make_qk_rope() { return std::make_unique<QkRope>(); }

}  // namespace trt_fuse

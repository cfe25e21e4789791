// TensorRT's parser looks an op up by its name alone, so this can't be called Transpose.
#include "tensorrt/op.h"

#include <algorithm>

#include "jit/plugin/text.h"
#include "ops/transpose/kernel.h"

namespace trt_fuse {
namespace {

class Permute final : public Op {
  std::string perm_;
  std::vector<int> order_;  // the output's axis i is the input's order_[i]

 public:
  char const* name() const override { return "Permute"; }
  int kernel_revision() const override { return 1; }
  std::vector<Attribute> attributes() override { return {{"perm", &perm_}}; }

  void interpret_attributes() override {
    auto const items = items_of(perm_, ',');
    require(!items.empty() && items.size() <= kMaxTransposeRank,
            "perm must list 1 to 8 axes, as in \"0,2,1\"");
    order_.clear();
    for (std::string_view const item : items) {
      int const axis = integer_in(item, 0, items.size() - 1);
      require(std::ranges::count(order_, axis) == 0, "perm must name each axis once");
      order_.push_back(axis);
    }
  }

  int input_count() const override { return 1; }

  SymbolicShape output_shape(int, std::span<SymbolicShape const> inputs,
                             trt::IExprBuilder&) const override {
    check_rank(inputs[0].size());
    SymbolicShape shape;
    for (int const axis : order_) shape.push_back(inputs[0][axis]);
    return shape;
  }

  bool accepts_input(int, Tensors const& inputs) const override { return inputs[0].is_linear(); }
  void check_shapes(Tensors const& inputs) const override { check_rank(inputs[0].rank()); }

  void launch(Tensors const& inputs, Tensors const& outputs, void*,
              cudaStream_t stream) const override {
    Tensor const x = inputs[0];
    TransposeArguments arguments{x.data, outputs[0].data, size_of(x.type), x.rank()};
    std::transform(order_.rbegin(), order_.rend(), arguments.axes.begin(), [&](int axis) {
      return TransposeArguments::Axis{x.shape[axis], volume(x.shape.subspan(axis + 1))};
    });
    transpose(arguments, stream);
  }

 private:
  void check_rank(size_t rank) const {
    require(rank == order_.size(), "perm must have one entry for each of the input's axes");
  }
};

}  // namespace

std::unique_ptr<Op> make_transpose() { return std::make_unique<Permute>(); }

}  // namespace trt_fuse

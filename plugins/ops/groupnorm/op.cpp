#include "tensorrt/op.h"

#include "ops/groupnorm/kernel.h"
#include "tensorrt/normalization.h"

namespace trt_fuse {
namespace {

class GroupNorm final : public Op {
  enum Input { kX, kGamma, kBeta, kAddend };

  int32_t groups_ = 32;
  float epsilon_ = 1e-5f;
  Activation activation_ = Activation::kNone;
  bool with_addend_ = false;

 public:
  char const* name() const override { return "GroupNorm"; }
  int kernel_revision() const override { return 2; }

  std::vector<Attribute> attributes() override {
    return {{"groups", &groups_},
            {"epsilon", &epsilon_},
            {"activation", Choice(&activation_, {"none", "silu"})},
            {"with_addend", &with_addend_}};
  }

  void check_attributes() const override {
    require(groups_ >= 1, "groups must be at least 1");
    check_epsilon(epsilon_);
  }

  int input_count() const override { return 3 + with_addend_; }
  Format output_format(int, Tensors const& inputs) const override { return inputs[kX].format; }

  bool accepts_input(int index, Tensors const& inputs) const override {
    Tensor const input = inputs[index];
    if (index == kAddend) return input.is_linear() && input.type == inputs[kX].type;
    if (index != kX) return accepts_parameter(index, kGamma, inputs);
    if (input.is_linear()) return input.is_float();
    return may_be_hwc8(input) && input.shape[1] != kDynamic &&
           input.shape[1] <= kMaxChannelsLastGroupNorm;
  }

  void check_shapes(Tensors const& inputs) const override {
    Shape const x = inputs[kX].shape;
    require(x.size() >= 3, "X must have at least 3 axes");
    int64_t const channels = unpadded_channels(kGamma, inputs);
    check_parameters(channels, kGamma, inputs);
    require(channels == kDynamic || channels % groups_ == 0, "groups must divide the channels");
    require(!is_static(x) || volume(x.subspan(1)) / groups_ <= kMaxAxisExtent,
            "a group may have at most 2^30 values");
    int64_t const per_image[] = {x[0], channels}, shared[] = {1, channels};
    require(!with_addend_ || may_match(inputs[kAddend].shape, per_image) ||
                may_match(inputs[kAddend].shape, shared),
            "the addend must be (N,C) or (1,C)");
  }

  size_t workspace_bytes(Tensors const&) const override { return kGroupNormWorkspaceBytes; }

  void launch(Tensors const& inputs, Tensors const& outputs, void* workspace,
              cudaStream_t stream) const override {
    Tensor const x = inputs[kX];
    int const channels = unpadded_channels(kGamma, inputs);
    GroupNormArguments const arguments{
        .x = x.data,
        .gamma = inputs[kGamma].data,
        .beta = inputs[kBeta].data,
        .addend = inputs.data_or_null(kAddend),
        .y = outputs[0].data,
        .workspace = workspace,
        .images = x.shape[0],
        .pixels = volume(x.shape.subspan(2)),
        .channels = channels,
        .groups = groups_,
        .addend_stride = with_addend_ && inputs[kAddend].shape[0] > 1 ? channels : 0,
        .epsilon = epsilon_,
        .type = x.type,
        .parameter_type = inputs[kGamma].type,
        .activation = activation_,
        .channels_last = !x.is_linear(),
    };
    groupnorm(arguments, stream);
  }
};

}  // namespace

std::unique_ptr<Op> make_groupnorm() { return std::make_unique<GroupNorm>(); }

}  // namespace trt_fuse

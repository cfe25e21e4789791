#include "device/gpu.h"
#include "ops/attention_8bit/kernel.h"
#include "ops/qk_rope/inputs.h"

namespace trt_fuse {
namespace {

// The inputs are QKRoPE's, then V for each stream, then the mask. V has K's extents.
class Attention8Bit final : public QkInputs {
  Layout value_layout_ = Layout::kBshd;
  int32_t value_offset_ = 0;
  float scale_ = 0;  // stands for 1 / sqrt(head size)
  bool with_mask_ = false;
  ValuePrecision value_precision_ = ValuePrecision::kAuto;

 public:
  char const* name() const override { return "Attention8Bit"; }
  int kernel_revision() const override { return 2; }

  std::vector<Attribute> attributes() override {
    std::vector<Attribute> all = QkInputs::attributes();
    all.insert(all.end(), {{"value_layout", Choice(&value_layout_, {"bshd", "bhsd", "packed"})},
                           {"value_offset", &value_offset_},
                           {"scale", &scale_},
                           {"with_mask", &with_mask_},
                           {"value_precision", Choice(&value_precision_, {"auto", "fp16"})}});
    return all;
  }

  void check_attributes() const override {
    QkInputs::check_attributes();
    check_packing(value_packing());
    require(std::isfinite(scale_) && scale_ >= 0, "scale must be finite and not negative");
  }

  int input_count() const override { return mask_index() + with_mask_; }

  SymbolicShape output_shape(int, std::span<SymbolicShape const> inputs,
                             trt::IExprBuilder& builder) const override {
    SymbolicShape const q = joined_shape(kQueries, inputs, builder);
    return {q[0], q[1], builder.operation(trt::DimensionOperation::kPROD, *q[2], *q[3])};
  }

  bool accepts_input(int index, Tensors const& inputs) const override {
    if (index < first_value()) return QkInputs::accepts_input(index, inputs);
    if (index < mask_index()) return accepts_like_first(index, inputs);
    return inputs[index].is_linear() && inputs[index].type == ElementType::kInt32;
  }

  void check_shapes(Tensors const& inputs) const override {
    QkInputs::check_shapes(inputs);
    Extents const q = extents(kQueries, inputs), k = extents(kKeys, inputs);
    require(q.head_size == kDynamic || (q.head_size % 2 == 0 && q.head_size <= kLargestHeadSize),
            "the head size must be even, and at most 128");
    require(may_equal(q.batch, k.batch), "Q and K must have the same batch");
    require(q.heads <= 0 || k.heads == kDynamic || (k.heads > 0 && q.heads % k.heads == 0),
            "Q's heads must be a multiple of K's");
    for (int stream = 0; stream < streams(); ++stream) {
      Shape const shape = inputs[first_value() + stream].shape;
      check_rank(shape.size(), value_layout_);
      Extents const v = extents(shape, value_packing()), own = extents(2 * stream + kKeys, inputs);
      require(may_equal(v.batch, own.batch) && may_equal(v.tokens, own.tokens) &&
                  may_equal(v.heads, own.heads) && may_equal(v.head_size, own.head_size),
              "V must have K's batch, tokens, heads and head size");
    }
    if (!with_mask_) return;
    Shape const mask = inputs[mask_index()].shape;
    require(mask.size() == 2 && (mask[0] == 1 || may_equal(mask[0], k.batch)) &&
                may_equal(mask[1], tokens(kKeys, inputs)),
            "the mask must be (batch or 1, keys)");
  }

  size_t workspace_bytes(Tensors const& inputs) const override {
    check_shapes(inputs);
    return attention_workspace_bytes(arguments(inputs, nullptr));
  }

  void prepare_gpu() const override {
    Gpu const& gpu = current_gpu();
    require(gpu.arch >= 80, "it needs a GPU of sm_80 or newer");
    require(gpu.code_arch >= 80, "it needs a library that was built with CUDAARCHS of 80 or more");
  }

  void launch(Tensors const& inputs, Tensors const& outputs, void* workspace,
              cudaStream_t stream) const override {
    prepare_gpu();  // older code would leave the output unwritten
    attention_8bit(arguments(inputs, outputs[0].data), workspace, stream);
  }

 private:
  int first_value() const { return QkInputs::input_count(); }
  int mask_index() const { return first_value() + streams(); }
  Packing value_packing() const { return {value_layout_, packing(kKeys).heads, value_offset_}; }

  AttentionArguments arguments(Tensors const& inputs, void* output) const {
    QkRopeArguments const keys = arguments_for(kKeys, inputs);
    QkRopeArguments values = keys;
    values.norm = HeadNorm::kNone;
    values.rotation = Rotation::kNone;
    for (int stream = 0; stream < streams(); ++stream) {
      values.sides[0].inputs[stream] =
          strided(inputs[first_value() + stream], value_packing(), keys.head_size);
    }
    bool const masks_each_sample = with_mask_ && inputs[mask_index()].shape[0] != 1;
    return {
        .inputs = {arguments_for(kQueries, inputs), keys, values},
        .mask = as<int32_t>(inputs.data_or_null(mask_index())),
        .mask_batch_stride = masks_each_sample ? keys.tokens : 0,
        .output = output,
        .scale = scale_ ? scale_ : 1 / std::sqrt(float(keys.head_size)),
        .precision = value_precision_,
    };
  }
};

}  // namespace

std::unique_ptr<Op> make_attention_8bit() { return std::make_unique<Attention8Bit>(); }

}  // namespace trt_fuse

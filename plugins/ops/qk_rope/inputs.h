// The inputs and attributes that QKRoPE and Attention8Bit share: Q and K for each stream, then
// their norms' weights in that order, then cos and sin.
#pragma once

#include "ops/qk_rope/kernel.h"
#include "tensorrt/normalization.h"
#include "tensorrt/op.h"

namespace trt_fuse {

class QkInputs : public Op {
 public:
  std::vector<Attribute> attributes() override {
    return {{"norm", Choice(&norm_, {"none", "head", "all"})},
            {"epsilon", &epsilon_},
            {"rotation", Choice(&rotation_, {"none", "interleaved", "halves"})},
            {"rotary_size", &rotary_size_},
            {"streams", &streams_},
            {"input_layout", Choice(&input_layout_, {"bshd", "bhsd", "packed"})},
            {"head_size", &head_size_},
            {"query_heads", &heads_[0]},
            {"key_heads", &heads_[1]},
            {"query_offset", &offsets_[0]},
            {"key_offset", &offsets_[1]}};
  }

  void check_attributes() const override {
    check_epsilon(epsilon_);
    require(streams_ == 1 || streams_ == 2, "streams must be 1 or 2");
    require(rotary_size_ >= 0 && rotary_size_ % 2 == 0, "rotary_size must be even");
    check_packing(packing(0));
    check_packing(packing(1));
  }

  int input_count() const override { return first_table() + 2 * rotates(); }

  bool accepts_input(int index, Tensors const& inputs) const override {
    if (index < first_weight()) return accepts_like_first(index, inputs);
    return accepts_parameter(index, index < first_table() ? first_weight() : first_table(), inputs);
  }

  void check_shapes(Tensors const& inputs) const override {
    for (int i = 0; i < first_weight(); ++i) check_rank(inputs[i].rank(), input_layout_);
    for (int i = 0; i < first_weight(); ++i) check_heads(i, inputs);
    for (int side = 0; side < 2; ++side) {
      int64_t const batch = extents(side, inputs).batch;
      require(batch * tokens(side, inputs) <= kMaxAxisExtent, "there may be at most 2^30 tokens");
      if (rotates()) check_tables(side, inputs);
    }
  }

 protected:
  // Batch, sequence, heads and head size. A packed tensor is (batch, sequence, width), and its
  // heads lie side by side in a part of that width.
  enum class Layout { kBshd, kBhsd, kPacked };

  struct Packing {
    Layout layout;
    int heads = 0, offset = 0;  // if it is packed
  };

  struct Extents {
    int64_t batch, tokens, heads, head_size;
  };

  static bool may_equal(int64_t a, int64_t b) { return a == b || a == kDynamic || b == kDynamic; }

  int streams() const { return streams_; }

  // Side 0 is the query's, and side 1 the key's.
  Packing packing(int side) const { return {input_layout_, heads_[side], offsets_[side]}; }

  void check_packing(Packing const& packing) const {
    require(packing.layout != Layout::kPacked || (head_size_ > 0 && packing.heads > 0),
            "packed inputs need head_size, query_heads and key_heads");
    require(packing.offset >= 0, "query_offset, key_offset and value_offset must not be negative");
  }

  static void check_rank(size_t rank, Layout layout) {
    require(rank == (layout == Layout::kPacked ? 3 : 4),
            "Q, K and V must have 4 axes, or 3 if they are packed");
  }

  Extents extents(Shape shape, Packing const& packing) const {
    if (packing.layout == Layout::kBshd) return {shape[0], shape[1], shape[2], shape[3]};
    if (packing.layout == Layout::kBhsd) return {shape[0], shape[2], shape[1], shape[3]};
    require(
        shape[2] == kDynamic || packing.offset + int64_t{packing.heads} * head_size_ <= shape[2],
        "the heads must lie within the packed input");
    return {shape[0], shape[1], packing.heads, head_size_};
  }

  Extents extents(int input, Tensors const& inputs) const {
    return extents(inputs[input].shape, packing(input % 2));
  }

  // Of both streams.
  int64_t tokens(int side, Tensors const& inputs) const {
    int64_t const first = extents(side, inputs).tokens;
    int64_t const second = streams_ == 2 ? extents(2 + side, inputs).tokens : 0;
    return first == kDynamic || second == kDynamic ? kDynamic : first + second;
  }

  // A side's batch, tokens of both streams, heads and head size.
  SymbolicShape joined_shape(int side, std::span<SymbolicShape const> inputs,
                             trt::IExprBuilder& builder) const {
    for (int i = 0; i < first_weight(); ++i) check_rank(inputs[i].size(), input_layout_);
    int const token_axis = input_layout_ == Layout::kBhsd ? 2 : 1;
    SymbolicShape const& first = inputs[side];
    auto const* tokens = first[token_axis];
    if (streams_ == 2) {
      tokens =
          builder.operation(trt::DimensionOperation::kSUM, *tokens, *inputs[2 + side][token_axis]);
    }
    if (input_layout_ != Layout::kPacked)
      return {first[0], tokens, first[3 - token_axis], first[3]};
    return {first[0], tokens, builder.constant(heads_[side]), builder.constant(head_size_)};
  }

  static HeadTensor strided(Tensor const& tensor, Packing const& packing, int64_t head_size) {
    Shape const shape = tensor.shape;
    int64_t const sample = volume(shape.subspan(1)), second_axis = volume(shape.subspan(2));
    int64_t const offset = packing.layout == Layout::kPacked ? packing.offset : 0;
    void* const data = static_cast<char*>(tensor.data) + offset * size_of(tensor.type);
    if (packing.layout == Layout::kBhsd) return {data, sample, head_size, second_axis};
    return {data, sample, second_axis, head_size};
  }

  // The arguments that read one side alone, as sides[0]. They have no output yet.
  QkRopeArguments arguments_for(int side, Tensors const& inputs) const {
    Extents const first = extents(side, inputs);
    QkRopeArguments args{
        .batch = int(first.batch),
        .tokens = int(tokens(side, inputs)),
        .first_tokens = int(first.tokens),
        .head_size = int(first.head_size),
        .rotary_size = int(rotary_size(inputs)),
        .epsilon = epsilon_,
        .norm = norm_,
        .rotation = rotation_,
        .type = inputs[0].type,
    };
    QkSide& own = args.sides[0];
    own.heads = first.heads;
    for (int stream = 0; stream < streams_; ++stream) {
      int const input = 2 * stream + side;
      own.inputs[stream] = strided(inputs[input], packing(side), first.head_size);
      if (norm_ == HeadNorm::kNone) continue;
      own.weights[stream] = inputs[first_weight() + input].data;
      args.weight_type = inputs[first_weight()].type;
    }
    if (rotates()) {
      Tensor const cos = inputs[first_table()];
      args.cos = cos.data;
      args.sin = inputs[first_table() + 1].data;
      args.table_batch_stride = cos.shape[0] == 1 ? 0 : volume(cos.shape.last(2));
      args.table_width = cos.shape[2];
      args.table_type = cos.type;
    }
    return args;
  }

 private:
  bool rotates() const { return rotation_ != Rotation::kNone; }
  int first_weight() const { return 2 * streams_; }
  int first_table() const { return first_weight() * (norm_ == HeadNorm::kNone ? 1 : 2); }

  int64_t rotary_size(Tensors const& inputs) const {
    return !rotates() ? 0 : rotary_size_ ? rotary_size_ : extents(0, inputs).head_size;
  }

  void check_heads(int input, Tensors const& inputs) const {
    Extents const own = extents(input, inputs), first_stream = extents(input % 2, inputs);
    require(may_equal(own.head_size, extents(0, inputs).head_size), "the head sizes differ");
    require(may_equal(own.batch, first_stream.batch) && may_equal(own.heads, first_stream.heads),
            "the two streams must have the same batch and heads");
    bool const known = own.heads != kDynamic && own.head_size != kDynamic;
    int64_t const width = known ? own.heads * own.head_size : kDynamic;
    require(width <= kMaxAxisExtent / 2, "a token's heads may have at most 2^29 values");
    if (norm_ == HeadNorm::kNone) return;
    int64_t const normalized[] = {norm_ == HeadNorm::kPerHead ? own.head_size : width};
    require(may_match(inputs[first_weight() + input].shape, normalized),
            "a norm's weight must have one value for each channel that it spans");
  }

  void check_tables(int side, Tensors const& inputs) const {
    Shape const table = inputs[first_table()].shape;
    require(table.size() == 3 && may_match(inputs[first_table() + 1].shape, table),
            "cos and sin must have one shape, of 3 axes");
    Extents const own = extents(side, inputs);
    require((table[0] == 1 || may_equal(table[0], own.batch)) &&
                may_equal(table[1], tokens(side, inputs)),
            "cos and sin must have a row for each token, for all samples or for each");
    int64_t const rotary = rotary_size(inputs);
    if (rotary == kDynamic) return;
    require(rotary % 2 == 0 && (own.head_size == kDynamic || rotary <= own.head_size),
            "an even number of a head's channels must be rotated");
    require(may_equal(table[2], rotary) || table[2] == rotary / 2,
            "cos and sin must have an entry for each rotated channel, or for each pair");
  }

  HeadNorm norm_ = HeadNorm::kNone;
  float epsilon_ = 1e-6f;
  Rotation rotation_ = Rotation::kInterleaved;
  int32_t rotary_size_ = 0;  // the whole head
  int32_t streams_ = 1;
  Layout input_layout_ = Layout::kBshd;
  // For packed inputs. Pairs are the query's and the key's.
  int32_t head_size_ = 0;
  int32_t heads_[2] = {0, 0};
  int32_t offsets_[2] = {0, 0};
};

}  // namespace trt_fuse

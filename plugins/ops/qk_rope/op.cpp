#include "tensorrt/op.h"

#include "ops/qk_rope/kernel.h"
#include "tensorrt/normalization.h"

namespace trt_fuse {
namespace {

// Batch, sequence, heads and head size. A packed tensor is (batch, sequence, width), and its heads
// lie side by side in a part of that width.
enum class Layout { kBshd, kBhsd, kPacked };

struct Extents {
  int64_t batch, tokens, heads, head_size;
};

// The inputs are Q and K for each stream, then their norms' weights in that order, then cos and
// sin.
class QkRope final : public Op {
  HeadNorm norm_ = HeadNorm::kNone;
  float epsilon_ = 1e-6f;
  Rotation rotation_ = Rotation::kInterleaved;
  int32_t rotary_size_ = 0;  // the whole head
  int32_t streams_ = 1;
  Layout input_layout_ = Layout::kBshd;
  Layout output_layout_ = Layout::kBshd;
  // For packed inputs. Pairs are the query's and the key's.
  int32_t head_size_ = 0;
  int32_t heads_[2] = {0, 0};
  int32_t offsets_[2] = {0, 0};

 public:
  char const* name() const override { return "QKRoPE"; }
  int kernel_revision() const override { return 1; }

  std::vector<Attribute> attributes() override {
    return {{"norm", Choice(&norm_, {"none", "head", "all"})},
            {"epsilon", &epsilon_},
            {"rotation", Choice(&rotation_, {"none", "interleaved", "halves"})},
            {"rotary_size", &rotary_size_},
            {"streams", &streams_},
            {"input_layout", Choice(&input_layout_, {"bshd", "bhsd", "packed"})},
            {"output_layout", Choice(&output_layout_, {"bshd", "bhsd"})},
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
    require(!is_packed() || (head_size_ > 0 && heads_[0] > 0 && heads_[1] > 0),
            "packed inputs need head_size, query_heads and key_heads");
    require(offsets_[0] >= 0 && offsets_[1] >= 0, "an offset must not be negative");
  }

  int input_count() const override { return first_table() + 2 * rotates(); }
  int output_count() const override { return 2; }

  SymbolicShape output_shape(int side, std::span<SymbolicShape const> inputs,
                             trt::IExprBuilder& builder) const override {
    for (int i = 0; i < first_weight(); ++i) check_rank(inputs[i].size());
    SymbolicShape const& first = inputs[side];
    auto const* tokens = first[token_axis()];
    if (streams_ == 2) {
      tokens = builder.operation(trt::DimensionOperation::kSUM, *tokens,
                                 *inputs[2 + side][token_axis()]);
    }
    auto const* const heads =
        is_packed() ? builder.constant(heads_[side]) : first[3 - token_axis()];
    auto const* const size = is_packed() ? builder.constant(head_size_) : first[3];
    if (output_layout_ == Layout::kBshd) return {first[0], tokens, heads, size};
    return {first[0], heads, tokens, size};
  }

  bool accepts_input(int index, Tensors const& inputs) const override {
    if (index < first_weight()) return accepts_like_first(index, inputs);
    return accepts_parameter(index, index < first_table() ? first_weight() : first_table(), inputs);
  }

  void check_shapes(Tensors const& inputs) const override {
    for (int i = 0; i < first_weight(); ++i) check_rank(inputs[i].rank());
    for (int i = 0; i < first_weight(); ++i) check_heads(i, inputs);
    for (int side = 0; side < 2; ++side) {
      int64_t const batch = extents(side, inputs).batch;
      require(batch * tokens(side, inputs) <= kMaxAxisExtent, "there may be at most 2^30 tokens");
      if (rotates()) check_tables(side, inputs);
    }
  }

  void launch(Tensors const& inputs, Tensors const& outputs, void*,
              cudaStream_t stream) const override {
    QkRopeArguments queries = arguments_for(0, inputs, outputs);
    QkRopeArguments const keys = arguments_for(1, inputs, outputs);
    bool const same_tokens = queries.batch == keys.batch && queries.tokens == keys.tokens &&
                             queries.first_tokens == keys.first_tokens;
    if (same_tokens) queries.sides[1] = keys.sides[0];
    qk_rope(queries, stream);
    if (!same_tokens) qk_rope(keys, stream);
  }

 private:
  bool is_packed() const { return input_layout_ == Layout::kPacked; }
  bool rotates() const { return rotation_ != Rotation::kNone; }
  int token_axis() const { return input_layout_ == Layout::kBhsd ? 2 : 1; }
  int first_weight() const { return 2 * streams_; }
  int first_table() const { return first_weight() * (norm_ == HeadNorm::kNone ? 1 : 2); }

  static bool may_equal(int64_t a, int64_t b) { return a == b || a == kDynamic || b == kDynamic; }

  Extents extents(int input, Tensors const& inputs) const {
    Shape const shape = inputs[input].shape;
    if (is_packed()) return {shape[0], shape[1], heads_[input % 2], head_size_};
    return {shape[0], shape[token_axis()], shape[3 - token_axis()], shape[3]};
  }

  int64_t tokens(int side, Tensors const& inputs) const {
    int64_t const first = extents(side, inputs).tokens;
    int64_t const second = streams_ == 2 ? extents(2 + side, inputs).tokens : 0;
    return first == kDynamic || second == kDynamic ? kDynamic : first + second;
  }

  int64_t rotary_size(Tensors const& inputs) const {
    return !rotates() ? 0 : rotary_size_ ? rotary_size_ : extents(0, inputs).head_size;
  }

  void check_rank(size_t rank) const {
    require(rank == (is_packed() ? 3 : 4), "Q and K must have 4 axes, or 3 if they are packed");
  }

  void check_heads(int input, Tensors const& inputs) const {
    Extents const own = extents(input, inputs), first_stream = extents(input % 2, inputs);
    require(may_equal(own.head_size, extents(0, inputs).head_size), "the head sizes differ");
    require(may_equal(own.batch, first_stream.batch) && may_equal(own.heads, first_stream.heads),
            "the two streams must have the same batch and heads");
    bool const known = own.heads != kDynamic && own.head_size != kDynamic;
    int64_t const width = known ? own.heads * own.head_size : kDynamic;
    require(width <= kMaxAxisExtent / 2, "a token's heads may have at most 2^29 values");
    int64_t const packed_width = inputs[input].shape.back();
    require(!is_packed() || packed_width == kDynamic || offsets_[input % 2] + width <= packed_width,
            "the heads must lie within the packed input");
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

  static HeadTensor strided(Tensor const& tensor, Layout layout, int64_t head_size, int offset) {
    Shape const shape = tensor.shape;
    int64_t const sample = volume(shape.subspan(1)), second_axis = volume(shape.subspan(2));
    void* const data = static_cast<char*>(tensor.data) + int64_t{offset} * size_of(tensor.type);
    if (layout == Layout::kBhsd) return {data, sample, head_size, second_axis};
    return {data, sample, second_axis, head_size};
  }

  // The arguments that run one side alone, as sides[0].
  QkRopeArguments arguments_for(int side, Tensors const& inputs, Tensors const& outputs) const {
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
    own.output = strided(outputs[side], output_layout_, first.head_size, 0);
    for (int stream = 0; stream < streams_; ++stream) {
      int const input = 2 * stream + side;
      own.inputs[stream] =
          strided(inputs[input], input_layout_, first.head_size, is_packed() ? offsets_[side] : 0);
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
};

}  // namespace

std::unique_ptr<Op> make_qk_rope() { return std::make_unique<QkRope>(); }

}  // namespace trt_fuse

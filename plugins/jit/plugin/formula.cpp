#include "jit/plugin/formula.h"

#include <algorithm>
#include <array>

#include "jit/plugin/text.h"
#include "tensorrt/op.h"

namespace trt_fuse {
namespace {

using enum trt::DimensionOperation;

constexpr int kMaxDepth = 32;

struct Operator {
  std::string_view name;
  trt::DimensionOperation operation;
};

constexpr Operator kOperators[] = {{"+", kSUM},
                                   {"-", kSUB},
                                   {"*", kPROD},
                                   {"min", kMIN},
                                   {"max", kMAX},
                                   {"floor_div", kFLOOR_DIV},
                                   {"ceil_div", kCEIL_DIV}};

int64_t calculate(trt::DimensionOperation operation, int64_t left, int64_t right) {
  if (operation == kMIN) return std::min(left, right);
  if (operation == kMAX) return std::max(left, right);
  if (operation == kFLOOR_DIV || operation == kCEIL_DIV) {
    require(right > 0, "a size is divided by a number that is not positive");
    return left / right + (operation == kCEIL_DIV ? left % right > 0 : -(left % right < 0));
  }
  int64_t result = 0;
  bool const overflows = operation == kSUM   ? __builtin_add_overflow(left, right, &result)
                         : operation == kSUB ? __builtin_sub_overflow(left, right, &result)
                                             : __builtin_mul_overflow(left, right, &result);
  require(!overflows, "a size overflows 64 bits");
  return result;
}

}  // namespace

Formula::Formula(std::string_view postfix, std::span<int const> ranks) {
  int depth = 0;
  for (std::string_view const word : split(postfix, ' ')) {
    auto const* const known = std::ranges::find(kOperators, word, &Operator::name);
    if (known != std::end(kOperators)) {
      require(depth-- >= 2, "a formula's operator lacks an operand");
      terms_.push_back({.kind = Term::Kind::kOperation, .operation = known->operation});
      continue;
    }
    require(++depth <= kMaxDepth, "a formula is nested more than 32 deep");
    if (!word.starts_with('x')) {
      terms_.push_back(
          {.kind = Term::Kind::kNumber, .number = integer_in(word, INT64_MIN, INT64_MAX)});
      continue;
    }
    auto const place = split(word.substr(1), '.');
    require(place.size() == 2, "a formula's extent must name an input and an axis");
    int const input = integer_in(place[0], 0, std::ssize(ranks) - 1);
    int const axis = integer_in(place[1], 0, ranks[input] - 1);
    terms_.push_back({.kind = Term::Kind::kExtent, .input = input, .axis = axis});
  }
  require(depth == 1, "a formula must give one value");
}

template <class Value, class Leaf, class Combine>
Value Formula::evaluate(Leaf leaf, Combine combine) const {
  std::array<Value, kMaxDepth> stack{};
  int depth = 0;
  for (Term const& term : terms_) {
    if (term.kind == Term::Kind::kOperation) {
      --depth;
      stack[depth - 1] = combine(term.operation, stack[depth - 1], stack[depth]);
    } else {
      stack[depth++] = leaf(term);
    }
  }
  return stack[0];
}

std::optional<int64_t> Formula::value(Tensors const& inputs) const {
  using Value = std::optional<int64_t>;
  return evaluate<Value>(
      [&](Term const& term) -> Value {
        if (term.kind == Term::Kind::kNumber) return term.number;
        int64_t const extent = inputs[term.input].shape[term.axis];
        return extent == kDynamic ? Value{} : extent;
      },
      [](trt::DimensionOperation operation, Value left, Value right) {
        return left && right ? calculate(operation, *left, *right) : Value{};
      });
}

trt::IDimensionExpr const* Formula::expression(std::span<SymbolicShape const> inputs,
                                               trt::IExprBuilder& builder) const {
  using Value = trt::IDimensionExpr const*;
  return evaluate<Value>(
      [&](Term const& term) -> Value {
        if (term.kind == Term::Kind::kNumber) return builder.constant(term.number);
        return inputs[term.input][term.axis];
      },
      [&](trt::DimensionOperation operation, Value left, Value right) {
        Value const result = builder.operation(operation, *left, *right);
        require(result, "TensorRT refuses an output's shape");
        return result;
      });
}

}  // namespace trt_fuse

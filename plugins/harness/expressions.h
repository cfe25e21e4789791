// Symbolic extents, as TensorRT's builder gives them to getOutputShapes.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <span>
#include <stdexcept>

#include "tensorrt/api.h"

namespace trt_fuse {

using Descriptors = std::span<trt::PluginTensorDesc const>;

// An extent as a function of the inputs' shapes.
class Expression final : public trt::IDimensionExpr, trt::apiv::VDimensionExpr {
 public:
  using Formula = std::function<int64_t(Descriptors inputs)>;

  Expression(Formula formula, bool constant) : formula_(std::move(formula)), constant_(constant) {
    mImpl = this;
  }

  static Expression const& from(trt::IDimensionExpr const& handle) {
    return static_cast<Expression const&>(handle);
  }

  int64_t evaluate(Descriptors inputs) const { return formula_(inputs); }
  bool isConstant() const noexcept override { return constant_; }
  int64_t getConstantValue() const noexcept override {
    return constant_ ? formula_({}) : INT64_MIN;
  }
  bool isSizeTensor() const noexcept override { return false; }

 private:
  Formula formula_;
  bool constant_;
};

// Owns the expressions that it makes.
class ExpressionBuilder final : public trt::IExprBuilder, trt::apiv::VExprBuilder {
 public:
  ExpressionBuilder() { mImpl = this; }

  trt::IDimensionExpr const* input_extent(int input, int axis) {
    return &expressions_.emplace_back(
        [=](Descriptors inputs) { return inputs[input].dims.d[axis]; }, false);
  }

  trt::IDimensionExpr const* constant(int64_t extent) noexcept override {
    return &expressions_.emplace_back([=](Descriptors) { return extent; }, true);
  }

  trt::IDimensionExpr const* operation(trt::DimensionOperation kind,
                                       trt::IDimensionExpr const& first,
                                       trt::IDimensionExpr const& second) noexcept override {
    Expression const& left = Expression::from(first);
    Expression const& right = Expression::from(second);
    return &expressions_.emplace_back(
        [kind, &left, &right](Descriptors inputs) {
          return apply(kind, left.evaluate(inputs), right.evaluate(inputs));
        },
        left.isConstant() && right.isConstant());
  }

  // The host has no outputs whose shapes depend on data.
  trt::IDimensionExpr const* declareSizeTensor(int32_t, trt::IDimensionExpr const&,
                                               trt::IDimensionExpr const&) override {
    return nullptr;
  }

 private:
  static int64_t apply(trt::DimensionOperation kind, int64_t left, int64_t right) {
    using enum trt::DimensionOperation;
    if (kind == kSUM) return left + right;
    if (kind == kSUB) return left - right;
    if (kind == kPROD) return left * right;
    if (kind == kMAX) return std::max(left, right);
    if (kind == kMIN) return std::min(left, right);
    if (kind == kFLOOR_DIV && right > 0) return left / right - (left % right < 0);
    if (kind == kCEIL_DIV && right > 0) return left / right + (left % right > 0);
    throw std::invalid_argument("the plugin host can't evaluate this shape expression");
  }

  std::deque<Expression> expressions_;
};

}  // namespace trt_fuse

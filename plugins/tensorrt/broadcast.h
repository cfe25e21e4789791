// Shapes of operands that share their last axis, and broadcast as in NumPy along the others.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "tensorrt/op.h"

namespace trt_fuse {

// Skips an empty shape, which stands for an operand that is absent. The first must be there.
inline void check_rows(std::initializer_list<Shape> operands) {
  require(!operands.begin()->empty(), "X must have at least one axis");
  for (size_t from_end = 0; from_end < trt::Dims::MAX_DIMS; ++from_end) {
    int64_t agreed = kDynamic;
    for (Shape const operand : operands) {
      if (from_end >= operand.size()) continue;
      int64_t const extent = operand.rbegin()[from_end];
      if (extent == kDynamic || (extent == 1 && from_end > 0)) continue;
      require(agreed == kDynamic || agreed == extent,
              "the operands must have the same last axis, and broadcast along the others");
      agreed = extent;
    }
    require(from_end > 0 || agreed <= kMaxAxisExtent, "X may have at most 2^30 channels");
  }
}

// Gives the simplest expression that it can, since TensorRT reasons about shapes through them.
inline trt::IDimensionExpr const* broadcast_extent(trt::IDimensionExpr const* a,
                                                   trt::IDimensionExpr const* b,
                                                   trt::IExprBuilder& builder) {
  using enum trt::DimensionOperation;
  if (a->isConstant()) return a->getConstantValue() == 1 ? b : a;
  if (b->isConstant()) return b->getConstantValue() == 1 ? a : b;
  if (a == b) return a;
  // The larger, unless one is 0.
  auto const* const smaller = builder.operation(kMIN, *a, *b);
  return builder.operation(kPROD, *builder.operation(kMAX, *a, *b),
                           *builder.operation(kMIN, *smaller, *builder.constant(1)));
}

inline SymbolicShape broadcast_rows(SymbolicShape const& a, SymbolicShape const& b,
                                    trt::IExprBuilder& builder) {
  require(!a.empty() && !b.empty(), "each operand must have at least one axis");
  SymbolicShape result = a.size() >= b.size() ? a : b;
  result.back() = a.back();
  for (size_t from_end = 1; from_end < std::min(a.size(), b.size()); ++from_end) {
    result.rbegin()[from_end] =
        broadcast_extent(a.rbegin()[from_end], b.rbegin()[from_end], builder);
  }
  return result;
}

}  // namespace trt_fuse

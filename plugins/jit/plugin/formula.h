// An integer formula over the inputs' shapes, in the postfix form that jit/extent.py writes.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "tensorrt/tensor.h"

namespace trt_fuse {

class Formula {
 public:
  // Throws unless it is well formed, and names only axes that inputs of these ranks have.
  Formula(std::string_view postfix, std::span<int const> ranks);

  // None if it depends on an extent that is still dynamic. Doesn't allocate.
  std::optional<int64_t> value(Tensors const& inputs) const;
  trt::IDimensionExpr const* expression(std::span<SymbolicShape const> inputs,
                                        trt::IExprBuilder& builder) const;

 private:
  struct Term {
    enum class Kind { kNumber, kExtent, kOperation } kind;
    int64_t number;
    int input;
    int axis;
    trt::DimensionOperation operation;
  };

  template <class Value, class Leaf, class Combine>
  Value evaluate(Leaf leaf, Combine combine) const;

  std::vector<Term> terms_;
};

}  // namespace trt_fuse

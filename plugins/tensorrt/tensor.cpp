#include "tensorrt/tensor.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <stdexcept>

namespace trt_fuse {
namespace {

struct TypePair {
  ElementType ours;
  trt::DataType theirs;
};

constexpr TypePair kTypes[] = {
    {ElementType::kFloat32, trt::DataType::kFLOAT}, {ElementType::kFloat16, trt::DataType::kHALF},
    {ElementType::kBFloat16, trt::DataType::kBF16}, {ElementType::kInt32, trt::DataType::kINT32},
    {ElementType::kInt64, trt::DataType::kINT64},   {ElementType::kFloat8, trt::DataType::kFP8},
};

}  // namespace

Tensor Tensors::operator[](int index) const {
  if (index >= size()) throw std::out_of_range("a tensor is missing");
  trt::PluginTensorDesc const& descriptor = descriptors_[index];
  if (!is_known(descriptor)) throw std::invalid_argument("a tensor's type or format is unknown");
  return {
      .type = element_type(descriptor.type),
      .format = descriptor.format == trt::TensorFormat::kHWC8 ? Format::kHwc8 : Format::kLinear,
      .shape = Shape(descriptor.dims.d, std::max(descriptor.dims.nbDims, 0)),
      .data = data_ ? const_cast<void*>(data_[index]) : nullptr,
  };
}

int64_t volume(Shape shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies{});
}

bool is_static(Shape shape) { return std::ranges::count(shape, kDynamic) == 0; }

int resolve_axis(int axis, int rank) {
  if (axis < -rank || axis >= rank) throw std::invalid_argument("axis is beyond the input's rank");
  return axis < 0 ? axis + rank : axis;
}

bool may_match(Shape actual, Shape expected, int without_axis) {
  if (without_axis != kNoAxis) {
    return actual.size() + 1 == expected.size() &&
           may_match(actual.first(without_axis), expected.first(without_axis)) &&
           may_match(actual.subspan(without_axis), expected.subspan(without_axis + 1));
  }
  return std::ranges::equal(actual, expected, [](int64_t a, int64_t b) {
    return a == b || a == kDynamic || b == kDynamic;
  });
}

bool is_known(trt::PluginTensorDesc const& descriptor) {
  return std::ranges::count(kTypes, descriptor.type, &TypePair::theirs) > 0 &&
         (descriptor.format == trt::TensorFormat::kLINEAR ||
          descriptor.format == trt::TensorFormat::kHWC8);
}

ElementType element_type(trt::DataType type) {
  auto const* const found = std::ranges::find(kTypes, type, &TypePair::theirs);
  if (found == std::end(kTypes)) {
    throw std::invalid_argument("inputs must be FP32, FP16, BF16, INT32 or INT64");
  }
  return found->ours;
}

trt::DataType data_type(ElementType type) {
  return std::ranges::find(kTypes, type, &TypePair::ours)->theirs;
}

}  // namespace trt_fuse

#include <algorithm>

#include "device/divisor.h"
#include "jit/plugin/convention.h"
#include "jit/pointwise_arguments.h"
#include "tensorrt/op.h"

namespace trt_fuse {
namespace {

enum Function { kContiguous, kBroadcast, kGeneral };

// Axes are counted from the innermost, where broadcasting aligns them.
int64_t extent_of(Tensor const& tensor, int axis) {
  return axis < tensor.rank() ? tensor.shape[tensor.rank() - 1 - axis] : 1;
}

// It stays constant where it can, since later layers may need that to build.
trt::IDimensionExpr const* broadcast(SymbolicShape const& extents, trt::IExprBuilder& builder) {
  using enum trt::DimensionOperation;
  SymbolicShape unknown;
  for (auto const* const extent : extents) {
    if (extent->isConstant() && extent->getConstantValue() != 1) return extent;
    if (!extent->isConstant() && !std::ranges::count(unknown, extent)) unknown.push_back(extent);
  }
  if (unknown.size() <= 1) return unknown.empty() ? extents[0] : unknown[0];
  auto const* largest = builder.constant(1);
  auto const* zero_or_one = largest;  // 0 wins over 1
  for (auto const* const extent : unknown) {
    largest = builder.operation(kMAX, *largest, *extent);
    zero_or_one = builder.operation(kMIN, *zero_or_one, *extent);
  }
  return builder.operation(kPROD, *largest, *zero_or_one);
}

// Fills in how each input is walked. An axis joins the one before it if the same inputs have both.
void describe_axes(PointwiseArguments& args, Tensors const& inputs, Tensor const& output) {
  int64_t strides[kMaxPointwiseInputs];
  std::ranges::fill(strides, 1);
  for (int axis = 0; axis < output.rank(); ++axis) {
    PointwiseArguments::Axis next{.extent = extent_of(output, axis)};
    if (next.extent == 1) continue;
    bool joins = args.axes > 0;
    for (int i = 0; i < inputs.size(); ++i) {
      int64_t const extent = extent_of(inputs[i], axis);
      next.strides[i] = extent == 1 ? 0 : strides[i];
      strides[i] *= extent;
      joins = joins && (extent == 1) == (args.axis[args.axes - 1].strides[i] == 0);
    }
    if (joins) {
      args.axis[args.axes - 1].extent *= next.extent;
    } else {
      args.axis[args.axes++] = next;
    }
  }
  if (args.axes == 0) args.axis[args.axes++].extent = 1;
  for (auto& axis : std::span(args.axis, args.axes)) {
    Divisor const divisor(std::min<int64_t>(axis.extent, INT32_MAX));
    axis.multiplier = divisor.multiplier;
    axis.shift = divisor.shift;
  }
}

class PointwiseConvention final : public Convention {
 public:
  std::vector<std::string> functions() const override {
    return {"contiguous", "broadcast", "general"};
  }

  SymbolicShape output_shape(int, std::span<SymbolicShape const> inputs,
                             trt::IExprBuilder& builder) const override {
    SymbolicShape shape(std::ranges::max(inputs, {}, &SymbolicShape::size).size());
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      SymbolicShape extents;
      for (SymbolicShape const& input : inputs) {
        if (axis < input.size()) extents.push_back(input.rbegin()[axis]);
      }
      shape.rbegin()[axis] = broadcast(extents, builder);
    }
    return shape;
  }

  void check_shapes(Tensors const& inputs) const override {
    for (int axis = 0; axis < kMaxPointwiseAxes; ++axis) {
      int64_t common = 1;
      for (int i = 0; i < inputs.size(); ++i) {
        int64_t const extent = extent_of(inputs[i], axis);
        if (extent == 1 || extent == kDynamic) continue;
        require(common == 1 || common == extent, "the inputs' shapes don't broadcast");
        common = extent;
      }
    }
  }

  void launch(Code const& code, Tensors const& inputs, Tensors const& outputs,
              cudaStream_t stream) const override {
    PointwiseArguments args{.elements = volume(outputs[0].shape)};
    if (args.elements == 0) return;
    describe_axes(args, inputs, outputs[0]);

    int narrowest = sizeof(int64_t), input_bytes = 0;
    bool aligned = true, broadcasts = false;
    for (int i = 0; i < inputs.size(); ++i) {
      Tensor const input = inputs[i];
      args.inputs[i] = input.data;
      input_bytes += size_of(input.type);
      narrowest = std::min(narrowest, size_of(input.type));
      aligned &= vector_aligned(input.data) || args.axis[0].strides[i] == 0;
      broadcasts |= volume(input.shape) != args.elements;
    }
    for (int i = 0; i < outputs.size(); ++i) {
      args.outputs[i] = outputs[i].data;
      narrowest = std::min(narrowest, size_of(outputs[i].type));
      aligned &= vector_aligned(outputs[i].data);
    }

    int const vector = pointwise_width(narrowest);
    bool const in_vectors = aligned && (!broadcasts || args.axis[0].extent % vector == 0);
    Function const function = !in_vectors ? kGeneral : broadcasts ? kBroadcast : kContiguous;
    int const width = in_vectors ? vector : 1;
    int const batch = pointwise_batch(width, function != kContiguous, input_bytes);
    void* pointers[] = {&args};
    code.launch({.function = function,
                 .blocks = ceil_div(args.elements, kPointwiseThreads * batch * width),
                 .threads = kPointwiseThreads,
                 .awaits_previous_kernel = true},
                pointers, stream);
  }
};

}  // namespace

std::unique_ptr<Convention> make_pointwise_convention(int inputs, int outputs) {
  require(inputs <= kMaxPointwiseInputs && outputs <= kMaxPointwiseOutputs,
          "a pointwise kernel has at most 8 inputs and 4 outputs");
  return std::make_unique<PointwiseConvention>();
}

}  // namespace trt_fuse

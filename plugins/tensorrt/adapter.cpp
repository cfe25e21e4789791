#include "tensorrt/adapter.h"

#include <algorithm>

#include "device/gpu.h"
#include "tensorrt/errors.h"

namespace trt_fuse {
namespace {

using Descriptors = std::vector<trt::PluginTensorDesc>;

constexpr int32_t kSuccess = 0;
constexpr int32_t kFailure = -1;

Descriptors descriptors_of(trt::DynamicPluginTensorDesc const* tensors, int count) {
  Descriptors descriptors;
  for (auto const& tensor : std::span(tensors, count)) descriptors.push_back(tensor.desc);
  return descriptors;
}

// What the clones of a plugin share.
struct Definition {
  std::unique_ptr<Op const> op;
  Fields fields;
  std::string description;

  explicit Definition(std::unique_ptr<Op> source)
      : fields(source->attributes(), Fields::Content::kValues),
        description(fields.text() +
                    " kernel_revision=" + std::to_string(source->kernel_revision())) {
    op = std::move(source);
  }
};

// It keeps nothing from configurePlugin, which TensorRT never calls on a deserialized plugin.
class Plugin final : public trt::IPluginV3,
                     public trt::IPluginV3OneCore,
                     public trt::IPluginV3OneBuild,
                     public trt::IPluginV3OneRuntime {
 public:
  explicit Plugin(std::shared_ptr<Definition const> definition)
      : definition_(std::move(definition)), op_(*definition_->op) {}

  trt::IPluginCapability* getCapabilityInterface(trt::PluginCapabilityType type) noexcept override {
    using enum trt::PluginCapabilityType;
    if (type == kCORE) return static_cast<trt::IPluginV3OneCore*>(this);
    if (type == kBUILD) return static_cast<trt::IPluginV3OneBuild*>(this);
    if (type == kRUNTIME) return static_cast<trt::IPluginV3OneRuntime*>(this);
    return nullptr;
  }

  trt::IPluginV3* clone() noexcept override { return new (std::nothrow) Plugin(definition_); }

  // ---- Core ----

  char const* getPluginName() const noexcept override { return op_.name(); }
  char const* getPluginVersion() const noexcept override { return kPluginVersion; }
  char const* getPluginNamespace() const noexcept override { return kPluginNamespace; }

  // ---- Build ----

  int32_t getNbOutputs() const noexcept override { return op_.output_count(); }

  int32_t getOutputDataTypes(trt::DataType* outputs, int32_t output_count,
                             trt::DataType const* inputs,
                             int32_t input_count) const noexcept override {
    return status_of([&] {
      check_counts(input_count, output_count);
      std::vector<ElementType> types(input_count);
      std::transform(inputs, inputs + input_count, types.begin(), element_type);
      for (int i = 0; i < output_count; ++i) outputs[i] = data_type(op_.output_type(i, types));
    });
  }

  int32_t getOutputShapes(trt::DimsExprs const* inputs, int32_t input_count, trt::DimsExprs const*,
                          int32_t, trt::DimsExprs* outputs, int32_t output_count,
                          trt::IExprBuilder& builder) noexcept override {
    return status_of([&] {
      check_counts(input_count, output_count);
      std::vector<SymbolicShape> shapes;
      for (auto const& input : std::span(inputs, input_count)) {
        shapes.emplace_back(input.d, input.d + std::max(input.nbDims, 0));
      }
      for (int i = 0; i < output_count; ++i) {
        SymbolicShape const shape = op_.output_shape(i, shapes, builder);
        require(shape.size() <= trt::Dims::MAX_DIMS, "an output has too many axes");
        outputs[i].nbDims = shape.size();
        std::ranges::copy(shape, outputs[i].d);
      }
    });
  }

  bool supportsFormatCombination(int32_t position, trt::DynamicPluginTensorDesc const* tensors,
                                 int32_t input_count, int32_t output_count) noexcept override {
    return reporting_errors(op_.name(), false, [&] {
      if (gpu_present()) current_gpu();  // says why, if the kernels can't run on this one
      check_counts(input_count, output_count);
      Descriptors const known = descriptors_of(tensors, position + 1);  // the rest are garbage
      if (!std::ranges::all_of(known, is_known)) return false;
      if (position < input_count) {
        // FP8 is for outputs only, so no op's rules need to mention it.
        return known.back().type != trt::DataType::kFP8 &&
               op_.accepts_input(position, Tensors(known));
      }
      return is_output(position - input_count, Tensors(known)[position],
                       Tensors(std::span(known).first(input_count)));
    });
  }

  int32_t configurePlugin(trt::DynamicPluginTensorDesc const* inputs, int32_t input_count,
                          trt::DynamicPluginTensorDesc const*,
                          int32_t output_count) noexcept override {
    return status_of([&] {
      check_counts(input_count, output_count);
      op_.check_shapes(Tensors(descriptors_of(inputs, input_count)));
    });
  }

  size_t getWorkspaceSize(trt::DynamicPluginTensorDesc const* inputs, int32_t input_count,
                          trt::DynamicPluginTensorDesc const*, int32_t) const noexcept override {
    return reporting_errors(op_.name(), size_t{0}, [&] {
      Descriptors largest = descriptors_of(inputs, input_count);
      for (int i = 0; i < input_count; ++i) largest[i].dims = inputs[i].max;
      return op_.workspace_bytes(Tensors(largest));
    });
  }

  // The launch rules choose from sizes alone, so there is nothing for TensorRT to time.
  int32_t getNbTactics() noexcept override { return 0; }
  int32_t getValidTactics(int32_t*, int32_t) noexcept override { return kSuccess; }
  int32_t getFormatCombinationLimit() noexcept override { return 100; }
  char const* getTimingCacheID() noexcept override { return definition_->description.c_str(); }
  char const* getMetadataString() noexcept override { return definition_->description.c_str(); }

  // ---- Runtime ----

  int32_t setTactic(int32_t) noexcept override { return kSuccess; }

  trt::IPluginV3* attachToContext(trt::IPluginResourceContext*) noexcept override {
    return clone();
  }

  trt::PluginFieldCollection const* getFieldsToSerialize() noexcept override {
    return definition_->fields.collection();
  }

  int32_t onShapeChange(trt::PluginTensorDesc const* inputs, int32_t input_count,
                        trt::PluginTensorDesc const*, int32_t output_count) noexcept override {
    return status_of([&] {
      check_counts(input_count, output_count);
      op_.check_shapes(Tensors(std::span(inputs, input_count)));
      if (gpu_present()) op_.prepare_gpu();
    });
  }

  int32_t enqueue(trt::PluginTensorDesc const* inputs, trt::PluginTensorDesc const* outputs,
                  void const* const* input_data, void* const* output_data, void* workspace,
                  cudaStream_t stream) noexcept override {
    return status_of([&] {
      Tensors const input_tensors(std::span(inputs, op_.input_count()), input_data);
      op_.check_shapes(input_tensors);
      op_.launch(input_tensors, Tensors(std::span(outputs, op_.output_count()), output_data),
                 workspace, stream);
    });
  }

 private:
  template <class Body>
  int32_t status_of(Body body) const noexcept {
    return reporting_errors(op_.name(), kFailure, [&] { return body(), kSuccess; });
  }

  void check_counts(int inputs, int outputs) const {
    require(inputs == op_.input_count(), "the node's inputs don't match its attributes");
    require(outputs == op_.output_count(), "the node's outputs don't match its attributes");
  }

  bool is_output(int index, Tensor const& candidate, Tensors const& inputs) const {
    std::vector<ElementType> types;
    for (int i = 0; i < inputs.size(); ++i) types.push_back(inputs[i].type);
    return candidate.type == op_.output_type(index, types) &&
           candidate.format == op_.output_format(index, inputs);
  }

  std::shared_ptr<Definition const> definition_;
  Op const& op_;
};

}  // namespace

Creator::Creator(OpFactory make_op)
    : make_op_(make_op),
      prototype_(make_op()),
      field_names_(prototype_->attributes(), Fields::Content::kNames) {}

trt::IPluginV3* Creator::createPlugin(char const*, trt::PluginFieldCollection const* fields,
                                      trt::TensorRTPhase) noexcept {
  return reporting_errors<trt::IPluginV3*>(getPluginName(), nullptr, [&] {
    std::unique_ptr<Op> op = make_op_();
    if (fields) read_fields(*fields, op->attributes());
    op->check_attributes();
    op->interpret_attributes();
    return new Plugin(std::make_shared<Definition const>(std::move(op)));
  });
}

}  // namespace trt_fuse

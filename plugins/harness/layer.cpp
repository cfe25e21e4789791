#include "harness/layer.h"

#include <algorithm>
#include <cstring>

namespace trt_fuse {
namespace {

using Capability = trt::PluginCapabilityType;

constexpr trt::TensorFormat kFormats[] = {trt::TensorFormat::kLINEAR, trt::TensorFormat::kHWC8};

template <class Interface>
Interface& capability(trt::IPluginV3& plugin, Capability type, char const* kind) {
  trt::IPluginCapability* const offered = plugin.getCapabilityInterface(type);
  check_interface(offered, kind);
  return *static_cast<Interface*>(offered);
}

trt::IPluginV3OneRuntime& runtime_of(trt::IPluginV3& plugin) {
  return capability<trt::IPluginV3OneRuntime>(plugin, Capability::kRUNTIME, "PLUGIN_V3ONE_RUNTIME");
}

trt::DynamicPluginTensorDesc range_of(trt::PluginTensorDesc descriptor, trt::Dims const& smallest,
                                      trt::Dims const& largest) {
  if (smallest.nbDims != largest.nbDims) throw std::invalid_argument("a rank can't be dynamic");
  descriptor.dims = largest;
  for (int axis = 0; axis < largest.nbDims; ++axis) {
    if (smallest.d[axis] != largest.d[axis]) descriptor.dims.d[axis] = -1;
  }
  return {descriptor, smallest, largest, largest};
}

bool within(trt::PluginTensorDesc const& tensor, trt::DynamicPluginTensorDesc const& range) {
  bool fits = tensor.type == range.desc.type && tensor.format == range.desc.format &&
              tensor.dims.nbDims == range.max.nbDims;
  for (int axis = 0; fits && axis < tensor.dims.nbDims; ++axis) {
    fits = range.min.d[axis] <= tensor.dims.d[axis] && tensor.dims.d[axis] <= range.max.d[axis];
  }
  return fits;
}

// A deep copy, as a plan holds, with the data at odd addresses since a plan promises no better.
class StoredFields {
 public:
  explicit StoredFields(trt::PluginFieldCollection const& source) {
    for (trt::PluginField field : std::span(source.fields, source.nbFields)) {
      std::string const data(static_cast<char const*>(field.data), bytes_of(field));
      field.name = bytes_.emplace_back(field.name).c_str();
      field.data = bytes_.emplace_back(" " + data).data() + 1;
      fields_.push_back(field);
    }
  }

  trt::PluginFieldCollection collection() const {
    return {static_cast<int32_t>(fields_.size()), fields_.data()};
  }

 private:
  static size_t bytes_of(trt::PluginField const& field) {
    using enum trt::PluginFieldType;
    if (field.type == kCHAR) return field.length;
    if (field.type == kINT32 || field.type == kFLOAT32) return size_t{4} * field.length;
    if (field.type == kINT64 || field.type == kFLOAT64) return size_t{8} * field.length;
    throw std::invalid_argument("the plugin host can't store a field of this type");
  }

  std::deque<std::string> bytes_;
  std::vector<trt::PluginField> fields_;
};

struct NoResources final : trt::IPluginResourceContext {
  trt::IGpuAllocator* getGpuAllocator() const noexcept override { return nullptr; }
  trt::IErrorRecorder* getErrorRecorder() const noexcept override { return nullptr; }
};

}  // namespace

Layer::Layer(PluginLibrary const& library, char const* op,
             trt::PluginFieldCollection const& attributes, Descriptors smallest_inputs,
             Descriptors largest_inputs)
    : library_(library), creator_(library.creator(op)), input_count_(largest_inputs.size()) {
  // The ONNX parser frees the plugin that it creates; the network keeps a clone.
  Plugin plugin(create(attributes, trt::TensorRTPhase::kBUILD)->clone());
  check_interface(plugin.get(), "PLUGIN");
  auto& build =
      capability<trt::IPluginV3OneBuild>(*plugin, Capability::kBUILD, "PLUGIN_V3ONE_BUILD");
  describe_outputs(build, smallest_inputs, largest_inputs);
  negotiate(build);
  configure(build);
  load(std::move(plugin));
}

Layer::Plugin Layer::create(trt::PluginFieldCollection const& fields,
                            trt::TensorRTPhase phase) const {
  Plugin plugin;
  library_.expect("createPlugin", [&] {
    plugin.reset(creator_.createPlugin("layer", &fields, phase));
    return plugin != nullptr;
  });
  // A plan names its plugins by what they say they are, and finds their creators by that name.
  auto const& core =
      capability<trt::IPluginV3OneCore>(*plugin, Capability::kCORE, "PLUGIN_V3ONE_CORE");
  if (std::strcmp(core.getPluginName(), creator_.getPluginName()) != 0 ||
      std::strcmp(core.getPluginVersion(), creator_.getPluginVersion()) != 0 ||
      std::strcmp(core.getPluginNamespace(), creator_.getPluginNamespace()) != 0) {
    throw std::runtime_error("the plugin and its creator go by different names");
  }
  return plugin;
}

void Layer::describe_outputs(trt::IPluginV3OneBuild& build, Descriptors smallest,
                             Descriptors largest) {
  std::vector<trt::DataType> input_types;
  std::vector<trt::DimsExprs> input_shapes(input_count_);
  for (int i = 0; i < input_count_; ++i) {
    trt::Dims const dims =
        ranges_.emplace_back(range_of(largest[i], smallest[i].dims, largest[i].dims)).desc.dims;
    input_types.push_back(largest[i].type);
    input_shapes[i].nbDims = dims.nbDims;
    for (int axis = 0; axis < dims.nbDims; ++axis) {
      input_shapes[i].d[axis] = dims.d[axis] < 0 ? expressions_.input_extent(i, axis)
                                                 : expressions_.constant(dims.d[axis]);
    }
  }

  output_count_ = build.getNbOutputs();
  std::vector<trt::DataType> types(output_count_);
  output_shapes_.resize(output_count_);
  library_.expect("getOutputDataTypes", [&] {
    return !build.getOutputDataTypes(types.data(), output_count_, input_types.data(), input_count_);
  });
  library_.expect("getOutputShapes", [&] {
    return !build.getOutputShapes(input_shapes.data(), input_count_, nullptr, 0,
                                  output_shapes_.data(), output_count_, expressions_);
  });
  for (int i = 0; i < output_count_; ++i) {
    trt::PluginTensorDesc const output{{}, types[i], trt::TensorFormat::kLINEAR, 1};
    ranges_.push_back(range_of(output, output_dims(i, smallest), output_dims(i, largest)));
  }
}

// Inputs keep the formats that they were given; each output takes the first that is accepted.
void Layer::negotiate(trt::IPluginV3OneBuild& build) {
  Ranges offered(ranges_.size());  // garbage beyond the position in question, as in TensorRT
  std::memset(static_cast<void*>(offered.data()), 0x5A, offered.size() * sizeof(offered[0]));
  for (int position = 0; position < std::ssize(ranges_); ++position) {
    auto const accepts = [&](trt::TensorFormat format) {
      ranges_[position].desc.format = format;
      offered[position] = ranges_[position];
      return library_.ask([&] {
        return build.supportsFormatCombination(position, offered.data(), input_count_,
                                               output_count_);
      });
    };
    if (position < input_count_ ? !accepts(ranges_[position].desc.format)
                                : std::ranges::none_of(kFormats, accepts)) {
      throw Declined(std::string(creator_.getPluginName()) +
                     " declines the type or format of tensor " + std::to_string(position));
    }
  }
}

void Layer::configure(trt::IPluginV3OneBuild& build) {
  auto const* const inputs = ranges_.data();
  auto const* const outputs = inputs + input_count_;
  library_.expect("configurePlugin", [&] {
    return !build.configurePlugin(inputs, input_count_, outputs, output_count_);
  });
  if (build.getNbTactics() != 0) throw std::runtime_error("the plugin host can't time tactics");
  workspace_bytes_ = library_.ask(
      [&] { return build.getWorkspaceSize(inputs, input_count_, outputs, output_count_); });
  if (char const* const id = build.getTimingCacheID()) timing_cache_id_ = id;
}

void Layer::load(Plugin built) {
  static NoResources resources;
  StoredFields const stored(*runtime_of(*built).getFieldsToSerialize());
  built.reset();
  Plugin const loaded = create(stored.collection(), trt::TensorRTPhase::kRUNTIME);
  attached_.reset(runtime_of(*loaded).attachToContext(&resources));
  check_interface(attached_.get(), "PLUGIN");
  runtime_ = &runtime_of(*attached_);
  library_.expect("setTactic", [&] { return !runtime_->setTactic(0); });
}

trt::PluginFieldCollection const& Layer::serialized_fields() const {
  return *runtime_->getFieldsToSerialize();
}

trt::Dims Layer::output_dims(int output, Descriptors inputs) const {
  trt::DimsExprs const& shape = output_shapes_[output];
  trt::Dims dims{};
  dims.nbDims = shape.nbDims;
  for (int axis = 0; axis < shape.nbDims; ++axis) {
    dims.d[axis] = Expression::from(*shape.d[axis]).evaluate(inputs);
  }
  return dims;
}

Descriptors Layer::set_shapes(Descriptors inputs) {
  current_.clear();
  if (!std::ranges::equal(inputs, std::span(ranges_).first(input_count_), within)) {
    throw std::invalid_argument("the inputs are outside the range that the layer was built for");
  }
  std::vector<trt::PluginTensorDesc> tensors(inputs.begin(), inputs.end());
  for (int i = 0; i < output_count_; ++i) {
    tensors.emplace_back(ranges_[input_count_ + i].desc).dims = output_dims(i, inputs);
  }
  library_.expect("onShapeChange", [&] {
    return !runtime_->onShapeChange(tensors.data(), input_count_, tensors.data() + input_count_,
                                    output_count_);
  });
  current_ = std::move(tensors);
  return Descriptors(current_).subspan(input_count_);
}

void Layer::enqueue(void const* const* inputs, void* const* outputs, void* workspace,
                    cudaStream_t stream) {
  if (current_.empty()) throw std::logic_error("the layer has no valid input shapes");
  library_.expect("enqueue", [&] {
    return !runtime_->enqueue(current_.data(), current_.data() + input_count_, inputs, outputs,
                              workspace, stream);
  });
}

}  // namespace trt_fuse

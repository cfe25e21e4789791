// One plugin layer, taken through the life that TensorRT gives it, with no TensorRT.
#pragma once

#include <memory>
#include <vector>

#include "harness/expressions.h"
#include "harness/plugin_library.h"

namespace trt_fuse {

// The plugin takes its inputs in other types or formats, if at all.
struct Declined : std::invalid_argument {
  using invalid_argument::invalid_argument;
};

class Layer {
 public:
  // Builds: create from fields, negotiate formats, configure, serialize, destroy. Then loads:
  // create from what was serialized, and attach. Extents that differ between the two ranges are
  // dynamic.
  Layer(PluginLibrary const& library, char const* op, trt::PluginFieldCollection const& attributes,
        Descriptors smallest_inputs, Descriptors largest_inputs);

  size_t workspace_bytes() const { return workspace_bytes_; }
  trt::PluginFieldCollection const& serialized_fields() const;
  char const* timing_cache_id() const { return timing_cache_id_.c_str(); }

  // Returns the outputs' descriptors.
  Descriptors set_shapes(Descriptors inputs);
  void enqueue(void const* const* inputs, void* const* outputs, void* workspace,
               cudaStream_t stream);

 private:
  using Plugin = std::unique_ptr<trt::IPluginV3>;
  using Ranges = std::vector<trt::DynamicPluginTensorDesc>;

  Plugin create(trt::PluginFieldCollection const& fields, trt::TensorRTPhase phase) const;
  void describe_outputs(trt::IPluginV3OneBuild& build, Descriptors smallest, Descriptors largest);
  void negotiate(trt::IPluginV3OneBuild& build);
  void configure(trt::IPluginV3OneBuild& build);
  void load(Plugin built);
  trt::Dims output_dims(int output, Descriptors inputs) const;

  PluginLibrary library_;
  trt::IPluginCreatorV3One& creator_;
  int input_count_;
  int output_count_ = 0;
  Ranges ranges_;  // inputs, then outputs
  ExpressionBuilder expressions_;
  std::vector<trt::DimsExprs> output_shapes_;
  size_t workspace_bytes_ = 0;
  std::string timing_cache_id_;

  Plugin attached_;
  trt::IPluginV3OneRuntime* runtime_ = nullptr;
  std::vector<trt::PluginTensorDesc> current_;  // inputs, then outputs; empty until set_shapes
};

}  // namespace trt_fuse

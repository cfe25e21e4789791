// Presents any Op to TensorRT as an IPluginV3 and its creator.
#pragma once

#include "tensorrt/fields.h"
#include "tensorrt/identity.h"
#include "tensorrt/op.h"

namespace trt_fuse {

class Creator final : public trt::IPluginCreatorV3One {
 public:
  explicit Creator(OpFactory make_op);

  trt::IPluginV3* createPlugin(char const* layer, trt::PluginFieldCollection const* fields,
                               trt::TensorRTPhase phase) noexcept override;
  trt::PluginFieldCollection const* getFieldNames() noexcept override {
    return field_names_.collection();
  }
  char const* getPluginName() const noexcept override { return prototype_->name(); }
  char const* getPluginVersion() const noexcept override { return kPluginVersion; }
  char const* getPluginNamespace() const noexcept override { return kPluginNamespace; }

 private:
  OpFactory make_op_;
  std::unique_ptr<Op> prototype_;
  Fields field_names_;
};

}  // namespace trt_fuse

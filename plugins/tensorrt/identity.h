// What every op of this library is registered under. trt_fuse_add_plugin_library defines both.
#pragma once

namespace trt_fuse {

constexpr char kPluginNamespace[] = TRT_FUSE_PLUGIN_NAMESPACE;
constexpr char kPluginVersion[] = TRT_FUSE_PLUGIN_VERSION;

}  // namespace trt_fuse

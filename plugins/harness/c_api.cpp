// The host as C functions, for host.py. Each returns a Status; trt_fuse_host_error says more.
#include "harness/layer.h"
#include "harness/memory_floor.h"

#define TRT_FUSE_EXPORT extern "C" __attribute__((visibility("default")))

namespace trt_fuse {
namespace {

enum Status : int32_t { kSuccess, kFailure, kDeclined };

thread_local std::string last_error;

template <class Body>
Status status_of(Body body) noexcept {
  try {
    body();
    return kSuccess;
  } catch (std::exception const& error) {
    last_error = error.what();
    return dynamic_cast<Declined const*>(&error) ? kDeclined : kFailure;
  }
}

}  // namespace

TRT_FUSE_EXPORT char const* trt_fuse_host_error() { return last_error.c_str(); }

TRT_FUSE_EXPORT Status trt_fuse_layer_create(char const* library, char const* op,
                                             trt::PluginFieldCollection const* attributes,
                                             trt::PluginTensorDesc const* smallest,
                                             trt::PluginTensorDesc const* largest, size_t inputs,
                                             Layer** layer) {
  return status_of([&] {
    *layer =
        new Layer(PluginLibrary(library), op, *attributes, {smallest, inputs}, {largest, inputs});
  });
}

TRT_FUSE_EXPORT Status trt_fuse_layer_destroy(Layer* layer) {
  return status_of([&] { delete layer; });
}

TRT_FUSE_EXPORT Status trt_fuse_layer_describe(Layer const* layer, size_t* workspace_bytes,
                                               trt::PluginFieldCollection* serialized_fields,
                                               char const** timing_cache_id) {
  return status_of([&] {
    *workspace_bytes = layer->workspace_bytes();
    *serialized_fields = layer->serialized_fields();
    *timing_cache_id = layer->timing_cache_id();
  });
}

TRT_FUSE_EXPORT Status trt_fuse_layer_set_shapes(Layer* layer, trt::PluginTensorDesc const* inputs,
                                                 size_t input_count,
                                                 trt::PluginTensorDesc const** outputs,
                                                 size_t* output_count) {
  return status_of([&] {
    Descriptors const described = layer->set_shapes({inputs, input_count});
    *outputs = described.data();
    *output_count = described.size();
  });
}

TRT_FUSE_EXPORT Status trt_fuse_layer_enqueue(Layer* layer, void const* const* inputs,
                                              void* const* outputs, void* workspace,
                                              cudaStream_t stream) {
  return status_of([&] { layer->enqueue(inputs, outputs, workspace, stream); });
}

TRT_FUSE_EXPORT Status trt_fuse_memory_floor_variants(int32_t* count) {
  return status_of([&] { *count = memory_floor_variants(); });
}

TRT_FUSE_EXPORT Status trt_fuse_memory_floor(void const* source, void* destination,
                                             size_t read_bytes, size_t written_bytes,
                                             int32_t variant, cudaStream_t stream) {
  return status_of([&] {
    Traffic const traffic{source, destination, int64_t(read_bytes), int64_t(written_bytes)};
    launch_memory_floor(traffic, variant, stream);
  });
}

}  // namespace trt_fuse

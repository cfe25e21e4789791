// Launching a kernel, and choosing its element types at run time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <limits>
#include <ranges>
#include <stdexcept>
#include <type_traits>

#include "device/element_type.h"
#include "device/gpu.h"
#include "device/launch_shape.h"

namespace trt_fuse {

// The kernel must begin with await_previous_kernel().
template <class... Parameters>
void launch(void (*kernel)(Parameters...), LaunchShape const& shape, cudaStream_t stream,
            std::type_identity_t<Parameters> const&... arguments) {
  constexpr int kSharedBytesWithoutOptIn = 32 * 1024;  // 48 KiB less the static scratch
  Gpu const& gpu = current_gpu();
  if (shape.blocks > std::numeric_limits<int32_t>::max()) {
    throw std::invalid_argument("the tensor needs more blocks than one launch can have");
  }
  if (shape.shared_bytes > kSharedBytesWithoutOptIn) {
    // Always the same limit, so that contexts on other threads can't lower it under us. A kernel
    // that wants more has no static scratch, and always wants the same.
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    std::max(gpu.dynamic_shared_bytes, shape.shared_bytes)),
               "raising the shared memory limit");
  }

  cudaLaunchAttribute attributes[2]{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = dependent_launch_enabled();
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(shape.cluster_blocks), 1, 1};

  cudaLaunchConfig_t config{};
  config.gridDim = dim3(shape.blocks);
  config.blockDim = dim3(shape.block.lanes, shape.block.teams, shape.block.layers);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream;
  config.attrs = attributes;
  if (gpu.runs_sm90_code) config.numAttrs = shape.cluster_blocks > 1 ? 2 : 1;
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

// Calls visit(T{}) for the C++ type of a floating-point element type.
template <class Visitor>
void with_float_type(ElementType type, Visitor visit) {
  if (type == ElementType::kFloat32) return visit(float{});
  if (type == ElementType::kFloat16) return visit(__half{});
  if (type == ElementType::kBFloat16) return visit(__nv_bfloat16{});
  throw std::invalid_argument("expected FP32, FP16 or BF16");
}

// Calls visit<option>() for the one of kOptions that equals `chosen`.
template <auto const& kOptions, size_t kIndex = 0, class Visitor>
void with_one_of(std::ranges::range_value_t<decltype(kOptions)> const& chosen, Visitor visit) {
  if constexpr (kIndex == kOptions.size()) {
    throw std::logic_error("the launch rules chose a kernel that was not compiled");
  } else if (chosen == kOptions[kIndex]) {
    visit.template operator()<kOptions[kIndex]>();
  } else {
    with_one_of<kOptions, kIndex + 1>(chosen, visit);
  }
}

// The same for a second tensor that is either FP32 or of the first one's type, T.
template <class T, class Visitor>
void with_float_or(ElementType type, Visitor visit) {
  return type == ElementType::kFloat32 ? visit(float{}) : visit(T{});
}

}  // namespace trt_fuse

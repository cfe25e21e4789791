// TensorRT's plugin interface: an SDK's headers if TENSORRT_INCLUDE_DIR names one, else abi.h.
#pragma once

#ifdef TRT_FUSE_SDK_HEADERS
#include <NvInferRuntime.h>
#else
#include "tensorrt/abi.h"
#endif

namespace trt_fuse {

namespace trt = nvinfer1;

}  // namespace trt_fuse

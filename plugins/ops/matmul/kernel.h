// Matrix products, accumulated in FP32.
#pragma once

#include "gemm/launch_rule.h"

namespace trt_fuse {

void matmul(Product const& product, void* y, cudaStream_t stream);

void matmul_on_hopper(Product const& product, void* y, ProductPlan const& plan,
                      cudaStream_t stream);

}  // namespace trt_fuse

#include "ops/matmul/op.h"

namespace trt_fuse {

std::unique_ptr<Op> make_matmul() { return std::make_unique<MatMul<false>>(); }

}  // namespace trt_fuse

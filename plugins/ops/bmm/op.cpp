#include "ops/matmul/op.h"

namespace trt_fuse {

std::unique_ptr<Op> make_bmm() { return std::make_unique<MatMul<true>>(); }

}  // namespace trt_fuse

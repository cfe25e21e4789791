#include "tensorrt/op.h"

namespace trt_fuse {

std::unique_ptr<Op> make_add_layernorm();
std::unique_ptr<Op> make_bmm();
std::unique_ptr<Op> make_compiled_kernel();
std::unique_ptr<Op> make_geglu();
std::unique_ptr<Op> make_groupnorm();
std::unique_ptr<Op> make_linear_cross_entropy();
std::unique_ptr<Op> make_matmul();
std::unique_ptr<Op> make_softmax();
std::unique_ptr<Op> make_softmax_cross_entropy();
std::unique_ptr<Op> make_transpose();
std::unique_ptr<Op> make_transpose_layernorm();

std::vector<OpFactory> library_ops() {
  std::vector<OpFactory> ops{make_transpose_layernorm,
                             make_softmax_cross_entropy,
                             make_groupnorm,
                             make_add_layernorm,
                             make_geglu,
                             make_softmax,
                             make_transpose,
                             make_compiled_kernel};
#ifdef TRT_FUSE_CUTLASS
  ops.insert(ops.end(), {make_matmul, make_bmm, make_linear_cross_entropy});
#endif
  return ops;
}

}  // namespace trt_fuse

// How compiled code is called: what shapes it gives and takes, and its launch.
#pragma once

#include <memory>

#include "jit/plugin/code.h"
#include "tensorrt/tensor.h"

namespace trt_fuse {

// Inputs always have the ranks that the convention was made with.
class Convention {
 public:
  virtual ~Convention() = default;

  virtual std::vector<std::string> functions() const = 0;
  virtual SymbolicShape output_shape(int index, std::span<SymbolicShape const> inputs,
                                     trt::IExprBuilder& builder) const = 0;
  virtual void check_shapes(Tensors const& inputs) const = 0;
  virtual void launch(Code const& code, Tensors const& inputs, Tensors const& outputs,
                      cudaStream_t stream) const = 0;
};

// The kernels of jit/pointwise.cuh.
std::unique_ptr<Convention> make_pointwise_convention(int inputs, int outputs);

// Formulas are separated by commas, and groups of them by semicolons.
struct TensorCall {
  std::string function;
  std::string output_shapes;
  std::string launch;        // blocks, threads, bytes of shared memory
  std::string requirements;  // pairs that must be equal
};

// One kernel that takes each input and output as a Tensor of jit/prelude.cuh.
std::unique_ptr<Convention> make_tensor_convention(TensorCall const& call,
                                                   std::span<int const> input_ranks, int outputs);

}  // namespace trt_fuse

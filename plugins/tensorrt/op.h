// All that an op declares. Parsing, cloning, serialization and registration follow from it.
#pragma once

#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

#include "tensorrt/attribute.h"
#include "tensorrt/tensor.h"

namespace trt_fuse {

inline void require(bool condition, char const* requirement) {
  if (!condition) throw std::invalid_argument(requirement);
}

// An op never changes once its attributes are set, so contexts on any thread may share it. It
// refuses by throwing.
class Op {
 public:
  virtual ~Op() = default;

  virtual char const* name() const = 0;
  // Raise it when the kernels' speed changes, so that timing caches forget them.
  virtual int kernel_revision() const = 0;
  virtual std::vector<Attribute> attributes() = 0;
  virtual void check_attributes() const {}
  // Called once, after that check, for an op that derives more from them.
  virtual void interpret_attributes() {}

  // Counts follow from the attributes alone, because enqueue is not told them.
  virtual int input_count() const = 0;
  virtual int output_count() const { return 1; }
  virtual ElementType output_type(int, std::span<ElementType const> inputs) const {
    return inputs[0];
  }
  virtual SymbolicShape output_shape(int, std::span<SymbolicShape const> inputs,
                                     trt::IExprBuilder&) const {
    return inputs[0];
  }
  virtual Format output_format(int, Tensors const&) const { return Format::kLinear; }

  // Whether inputs[index] may have its type and format, given the inputs before it.
  virtual bool accepts_input(int index, Tensors const& inputs) const = 0;
  // While the engine is built, an extent may be kDynamic.
  virtual void check_shapes(Tensors const& inputs) const = 0;
  virtual size_t workspace_bytes(Tensors const& /*largest_inputs*/) const { return 0; }

  // For work that launch() may not do. Called, with a GPU current, whenever the shapes change.
  virtual void prepare_gpu() const {}
  // Must not allocate or synchronize. Tensors may be empty and the workspace dirty.
  virtual void launch(Tensors const& inputs, Tensors const& outputs, void* workspace,
                      cudaStream_t stream) const = 0;
};

using OpFactory = std::unique_ptr<Op> (*)();

template <class Declared>
std::unique_ptr<Op> make_op() {
  return std::make_unique<Declared>();
}

// The ops that a library offers. Each library defines it once; ours follows from ops/ops.txt.
std::vector<OpFactory> library_ops();

}  // namespace trt_fuse

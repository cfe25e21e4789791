// y = (a b + bias) * activation(a gate + gate_bias). Neither product reaches memory.
#pragma once

#include "gemm/launch_rule.h"

namespace trt_fuse {

enum class GateActivation { kGelu, kTanhGelu, kSilu };

struct LinearGluArguments {
  Product product;   // gated
  void const* bias;  // (columns), of the product's type; both may be null
  void const* gate_bias;
  void* y;
  GateActivation activation;
};

void linear_glu(LinearGluArguments const& arguments, cudaStream_t stream);

void linear_glu_on_hopper(LinearGluArguments const& arguments, ProductPlan const& plan,
                          cudaStream_t stream);

}  // namespace trt_fuse

#include "ops/add_layernorm/kernel.h"

#include "rows/hooks.cuh"
#include "rows/normalize.cuh"

namespace trt_fuse {

void add_layernorm(AddLayerNormArguments const& args, cudaStream_t stream) {
  with_float_type(args.type, [&]<class T>(T) {
    with_float_or<T>(args.parameter_type, [&]<class Parameter>(Parameter) {
      rows::LoadSum<T> const load{as<T>(args.x), as<T>(args.residual), as<T>(args.bias),
                                  as<T>(args.sum)};
      rows::StoreAffine<T, Parameter, true> const store{
          as<T>(args.normalized), as<Parameter>(args.gamma), as<Parameter>(args.beta)};
      rows::normalize<T, Norm::kLayer>(args.layout, args.type, load, store, args.epsilon, stream);
    });
  });
}

}  // namespace trt_fuse

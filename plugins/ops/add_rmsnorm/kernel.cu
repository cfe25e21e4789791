#include "ops/add_rmsnorm/kernel.h"

#include "rows/hooks.cuh"
#include "rows/normalize.cuh"

namespace trt_fuse {

void add_rmsnorm(AddRmsNormArguments const& args, cudaStream_t stream) {
  with_float_type(args.type, [&]<class T>(T) {
    with_float_or<T>(args.parameter_type, [&]<class Parameter>(Parameter) {
      rows::LoadSum<T> const load{as<T>(args.x), as<T>(args.residual), nullptr, as<T>(args.sum)};
      rows::StoreAffine<T, Parameter, false> const store{as<T>(args.normalized),
                                                         as<Parameter>(args.gamma), nullptr};
      rows::normalize<T, Norm::kRms>(args.layout, args.type, load, store, args.epsilon, stream);
    });
  });
}

}  // namespace trt_fuse

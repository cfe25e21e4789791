// What the launch rules need to know about a GPU, and whether our code can run on it.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace trt_fuse {

struct Gpu {
  int multiprocessors;
  int threads_per_multiprocessor;
  int dynamic_shared_bytes;  // the most that one block may ask for
  // Whether kernels can use clusters. False on a new GPU that runs code compiled for an older one.
  bool runs_sm90_code;
  int arch = 0;       // 90 for sm_90
  int code_arch = 0;  // what the code that it runs was compiled for

  int64_t resident_threads() const { return int64_t{multiprocessors} * threads_per_multiprocessor; }
};

// Cached for each device. Throws, with the reason, if the kernels can't run on it.
Gpu const& current_gpu();

// False on a machine with no driver, where a plugin can still be created and described.
bool gpu_present();

// Whether a kernel may start while the one before it still runs (programmatic dependent launch).
// TensorRT promises nothing about that, so TRT_FUSE_PDL=0 in the environment turns it off.
bool dependent_launch_enabled();

int device_attribute(cudaDeviceAttr name, int device);

void check_cuda(cudaError_t status, char const* action);

}  // namespace trt_fuse

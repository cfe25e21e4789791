#include "device/gpu.h"

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "device/arch.cuh"

namespace trt_fuse {
namespace {

// Kept back from a block's shared memory for the static scratch of the reductions.
constexpr int kStaticSharedBytes = 16 * 1024;

// Never launched: its attributes tell which compiled version of the library the driver picked.
__global__ void probe() {}

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, name, device), "querying the GPU");
  return value;
}

Gpu describe(int device) {
  int const arch = 10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
                   attribute(cudaDevAttrComputeCapabilityMinor, device);
  std::string const this_gpu = "this GPU is sm_" + std::to_string(arch);
  if (arch < kOldestArch) {
    throw std::runtime_error(this_gpu + "; the plugins need sm_" + std::to_string(kOldestArch) +
                             " or newer");
  }
  cudaFuncAttributes code{};
  if (cudaError_t const status = cudaFuncGetAttributes(&code, probe); status != cudaSuccess) {
    throw std::runtime_error(this_gpu + " and can't load the plugins' code (" +
                             cudaGetErrorString(status) +
                             "); rebuild with CUDAARCHS=" + std::to_string(arch));
  }
  return {
      .multiprocessors = attribute(cudaDevAttrMultiProcessorCount, device),
      .threads_per_multiprocessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor, device),
      .dynamic_shared_bytes =
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device) - kStaticSharedBytes,
      .runs_sm90_code = code.ptxVersion >= 90,
      .arch = arch,
  };
}

}  // namespace

Gpu const& current_gpu() {
  static std::mutex mutex;
  static std::map<int, Gpu> gpus;
  int device = 0;
  check_cuda(cudaGetDevice(&device), "looking for a GPU");
  std::scoped_lock const lock(mutex);
  if (!gpus.contains(device)) gpus.emplace(device, describe(device));
  return gpus.at(device);
}

bool gpu_present() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
}

void check_cuda(cudaError_t status, char const* action) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string(action) + ": " + cudaGetErrorString(status));
  }
}

}  // namespace trt_fuse

#include "device/gpu.h"

#include <strings.h>

#include <cstdlib>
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

Gpu describe(int device) {
  dependent_launch_enabled();  // refuses a bad setting before any engine is built
  int const arch = 10 * device_attribute(cudaDevAttrComputeCapabilityMajor, device) +
                   device_attribute(cudaDevAttrComputeCapabilityMinor, device);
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
      .multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount, device),
      .threads_per_multiprocessor =
          device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor, device),
      .dynamic_shared_bytes =
          device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device) - kStaticSharedBytes,
      .runs_sm90_code = code.ptxVersion >= 90,
      .arch = arch,
      .code_arch = code.ptxVersion,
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

bool dependent_launch_enabled() {
  static bool const enabled = [] {
    char const* const value = std::getenv("TRT_FUSE_PDL");
    if (!value) return true;
    for (char const* const on : {"", "1", "on", "true", "yes"}) {
      if (strcasecmp(value, on) == 0) return true;
    }
    for (char const* const off : {"0", "off", "false", "no"}) {
      if (strcasecmp(value, off) == 0) return false;
    }
    throw std::invalid_argument("TRT_FUSE_PDL is '" + std::string(value) + "'; set it to 0 or 1");
  }();
  return enabled;
}

int device_attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, name, device), "querying the GPU");
  return value;
}

void check_cuda(cudaError_t status, char const* action) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string(action) + ": " + cudaGetErrorString(status));
  }
}

}  // namespace trt_fuse

// The compiled code that a plugin carries, and its launch.
#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace trt_fuse {

struct KernelLaunch {
  int function;  // an index into the code's functions
  int64_t blocks;
  int64_t threads;
  int64_t shared_bytes = 0;
  bool awaits_previous_kernel = false;  // as code for sm_90 and later can
};

class Code {
 public:
  // `target` is 90 for sm_90.
  Code(int target, std::string_view cubin_base64, std::string ptx,
       std::vector<std::string> functions);

  // On the current GPU, if that is not done yet. Throws, with the remedy, if it can't run there.
  std::vector<cudaKernel_t> const& load() const;
  void launch(KernelLaunch const& shape, void** arguments, cudaStream_t stream) const;

 private:
  std::string const& image_for(int device) const;

  int target_;
  std::string cubin_;
  std::string ptx_;
  std::vector<std::string> functions_;
  mutable std::mutex mutex_;
  mutable std::map<int, std::vector<cudaKernel_t>> kernels_;  // by device
};

}  // namespace trt_fuse

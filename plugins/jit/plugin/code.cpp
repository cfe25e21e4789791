#include "jit/plugin/code.h"

#include "device/gpu.h"
#include "device/launch_shape.h"
#include "tensorrt/op.h"

namespace trt_fuse {
namespace {

std::string from_base64(std::string_view text) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  while (text.ends_with('=')) text.remove_suffix(1);
  std::string bytes;
  uint32_t pending = 0;
  int bits = 0;
  for (char const digit : text) {
    size_t const value = kDigits.find(digit);
    require(value != kDigits.npos, "attribute 'cubin' must be base64");
    pending = pending << 6 | value;
    if ((bits += 6) >= 8) bytes.push_back(pending >> (bits -= 8));
  }
  return bytes;
}

// Layers with the same code share it. It is never unloaded, since a captured graph or a kernel in
// flight may outlive its plugin.
cudaLibrary_t library_of(std::string const& image) {
  static std::mutex mutex;
  static auto& libraries = *new std::map<std::string, cudaLibrary_t>;
  std::scoped_lock const lock(mutex);
  auto& [kept_image, library] = *libraries.try_emplace(image).first;
  if (!library) {
    cudaLibrary_t loaded;
    check_cuda(cudaLibraryLoadData(&loaded, kept_image.c_str(), {}, {}, 0, {}, {}, 0),
               "loading the kernel's code; build the engine with trt-fuse on this kind of GPU");
    library = loaded;
  }
  return library;
}

}  // namespace

Code::Code(int target, std::string_view cubin_base64, std::string ptx,
           std::vector<std::string> functions)
    : target_(target),
      cubin_(from_base64(cubin_base64)),
      ptx_(std::move(ptx)),
      functions_(std::move(functions)) {
  require(cubin_.starts_with("\177ELF"), "attribute 'cubin' is not compiled code");
}

std::string const& Code::image_for(int device) const {
  int const major = device_attribute(cudaDevAttrComputeCapabilityMajor, device);
  int const arch = 10 * major + device_attribute(cudaDevAttrComputeCapabilityMinor, device);
  if (arch < target_) {
    throw std::runtime_error("the kernel was compiled for sm_" + std::to_string(target_) +
                             " and this GPU is sm_" + std::to_string(arch) +
                             "; run trt-fuse again on this kind of GPU");
  }
  // Machine code runs on later GPUs of its generation, but Tegra's run only their own.
  bool const compatible = major == target_ / 10 && !device_attribute(cudaDevAttrIntegrated, device);
  return arch == target_ || compatible ? cubin_ : ptx_;
}

std::vector<cudaKernel_t> const& Code::load() const {
  int device = 0;
  check_cuda(cudaGetDevice(&device), "looking for a GPU");
  std::scoped_lock const lock(mutex_);
  if (auto const found = kernels_.find(device); found != kernels_.end()) return found->second;

  cudaLibrary_t const library = library_of(image_for(device));
  std::vector<cudaKernel_t> kernels;
  for (std::string const& function : functions_) {
    cudaKernel_t& kernel = kernels.emplace_back();
    check_cuda(cudaLibraryGetKernel(&kernel, library, function.c_str()), "finding the kernel");
    cudaFuncAttributes needs{};  // asking also finishes a lazy load, so that enqueue needn't
    check_cuda(cudaFuncGetAttributes(&needs, kernel), "loading the kernel");
    int const most_shared = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
    check_cuda(cudaKernelSetAttributeForDevice(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                               most_shared - needs.sharedSizeBytes, device),
               "raising the shared memory limit");
  }
  return kernels_[device] = std::move(kernels);
}

void Code::launch(KernelLaunch const& shape, void** arguments, cudaStream_t stream) const {
  require(shape.blocks > 0 && shape.blocks <= INT32_MAX, "a launch has 1 to 2^31 - 1 blocks");
  require(shape.threads > 0 && shape.threads <= kMaxBlockThreads, "a block has 1 to 1024 threads");
  require(shape.shared_bytes >= 0 && shape.shared_bytes <= INT32_MAX,
          "a block can't have that much shared memory");
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = dependent_launch_enabled();
  cudaLaunchConfig_t const config{.gridDim = dim3(shape.blocks),
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                  .stream = stream,
                                  .attrs = &overlap,
                                  .numAttrs = shape.awaits_previous_kernel && target_ >= 90};
  check_cuda(cudaLaunchKernelExC(&config, load().at(shape.function), arguments),
             "launching a kernel");
}

}  // namespace trt_fuse

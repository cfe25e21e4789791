#include "gemm/tensor_map.h"

#include <stdexcept>
#include <string>

#include "device/gpu.h"

namespace trt_fuse {
namespace {

// Looked up, not linked, since the library must load on a machine with no driver.
auto find_encoder() {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                              cudaEnableDefault),
             "looking for the driver's tensor maps");
  if (!function) throw std::runtime_error("the driver has no tensor maps");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

CUtensorMap tensor_map(Matrix const& matrix, int64_t batches, int box_rows, int box_columns) {
  static auto const encode = find_encoder();
  auto const [data, rows, columns, pitch] = matrix;
  cuuint64_t const extents[] = {cuuint64_t(columns), cuuint64_t(rows), cuuint64_t(batches)};
  cuuint64_t const row_bytes = pitch * sizeof(uint16_t);
  cuuint64_t const strides[] = {row_bytes, row_bytes * rows};
  cuuint32_t const box[] = {cuuint32_t(box_columns), cuuint32_t(box_rows), 1};
  auto const swizzle = box_columns == 64   ? CU_TENSOR_MAP_SWIZZLE_128B
                       : box_columns == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                           : CU_TENSOR_MAP_SWIZZLE_32B;
  cuuint32_t const steps[] = {1, 1, 1};
  CUtensorMap map;
  CUresult const status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<void*>(data), extents, strides,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("describing a matrix: driver error " + std::to_string(status));
  }
  return map;
}

}  // namespace trt_fuse

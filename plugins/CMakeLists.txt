# What all code that includes our headers needs.
add_library(trt_fuse_headers INTERFACE)
set_target_properties(trt_fuse_headers PROPERTIES EXPORT_NAME headers)
target_compile_features(trt_fuse_headers INTERFACE cxx_std_20)
target_compile_options(trt_fuse_headers INTERFACE
  $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)  # Debian 12's CMake doesn't know cuda_std_20
target_include_directories(trt_fuse_headers INTERFACE
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>")

# What trt_fuse_add_plugin_library puts into every plugin library, ours or a user's.
add_library(trt_fuse_adapter INTERFACE)
add_library(trt_fuse::adapter ALIAS trt_fuse_adapter)
set_target_properties(trt_fuse_adapter PROPERTIES EXPORT_NAME adapter)
target_link_libraries(trt_fuse_adapter INTERFACE trt_fuse_headers ${CMAKE_DL_LIBS})
set(trt_fuse_adapter_sources device/gpu.cu tensorrt/adapter.cpp tensorrt/entry_points.cpp
  tensorrt/errors.cpp tensorrt/fields.cpp tensorrt/registry.cpp tensorrt/tensor.cpp
  CACHE INTERNAL "Relative to plugins/")
foreach(source IN LISTS trt_fuse_adapter_sources)
  target_sources(trt_fuse_adapter INTERFACE
    "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/${source}>")
endforeach()
# nodelete: a registry keeps pointers to the creators after its host has closed the library.
target_link_options(trt_fuse_adapter INTERFACE LINKER:-z,nodelete LINKER:--no-undefined
  "$<BUILD_INTERFACE:LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map>")

# For our own targets alone.
add_library(trt_fuse_options INTERFACE)
target_include_directories(trt_fuse_options SYSTEM INTERFACE
  ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(trt_fuse_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
target_link_libraries(trt_fuse_options INTERFACE trt_fuse_headers ${CMAKE_DL_LIBS})

# Targets that see TensorRT's interface link to this, which chooses the headers.
add_library(trt_fuse_tensorrt_headers INTERFACE)
_trt_fuse_choose_tensorrt_headers(trt_fuse_tensorrt_headers INTERFACE)

function(trt_fuse_add_library target kind)
  add_library(${target} ${kind} ${ARGN})
  target_link_libraries(${target} PRIVATE trt_fuse_options)
  _trt_fuse_keep_private(${target})
  if(kind STREQUAL "SHARED")
    target_link_options(${target} PRIVATE $<TARGET_PROPERTY:trt_fuse_adapter,INTERFACE_LINK_OPTIONS>)
  endif()
endfunction()

set(trt_fuse_ops add_layernorm geglu groupnorm softmax softmax_cross_entropy transpose
  transpose_layernorm CACHE INTERNAL "A folder for each")
list(TRANSFORM trt_fuse_ops APPEND /kernel.cu OUTPUT_VARIABLE kernels)

trt_fuse_add_library(trt_fuse_gpu STATIC device/gpu.cu)
trt_fuse_add_library(trt_fuse_kernels STATIC ${kernels}
  launch_rules/cross_entropy.cpp launch_rules/groupnorm.cpp launch_rules/layernorm.cpp
  launch_rules/matmul.cpp launch_rules/softmax.cpp launch_rules/transpose.cpp)
target_link_libraries(trt_fuse_kernels PUBLIC trt_fuse_gpu)

include(../cmake/FindCutlass.cmake)
if(CUTLASS_INCLUDE_DIR)
  set(product_ops linear_cross_entropy matmul)
  set(trt_fuse_ops ${trt_fuse_ops} ${product_ops} CACHE INTERNAL "A folder for each")
  add_library(trt_fuse_cutlass INTERFACE)
  target_include_directories(trt_fuse_cutlass SYSTEM INTERFACE ${CUTLASS_INCLUDE_DIR})
  target_compile_options(trt_fuse_cutlass INTERFACE
    $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
  target_compile_definitions(trt_fuse_kernels PUBLIC TRT_FUSE_CUTLASS)
  target_link_libraries(trt_fuse_kernels PRIVATE trt_fuse_cutlass)
  list(TRANSFORM product_ops APPEND /kernel.cu OUTPUT_VARIABLE kernels)
  target_sources(trt_fuse_kernels PRIVATE ${kernels})

  # Code for sm_90a runs on no other GPU, so it is compiled apart, and only if Hopper is a target.
  if("${CMAKE_CUDA_ARCHITECTURES}" MATCHES "(^|;)(90|all|native)")
    list(TRANSFORM product_ops APPEND /hopper.cu OUTPUT_VARIABLE kernels)
    trt_fuse_add_library(trt_fuse_hopper STATIC ${kernels} matmul/tensor_map.cpp)
    set_target_properties(trt_fuse_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
    target_compile_options(trt_fuse_hopper PRIVATE
      $<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a>)
    target_compile_definitions(trt_fuse_hopper PUBLIC TRT_FUSE_SM90A)
    target_link_libraries(trt_fuse_hopper PRIVATE trt_fuse_cutlass trt_fuse_gpu)
    target_link_libraries(trt_fuse_kernels PUBLIC trt_fuse_hopper)
  endif()
endif()

function(trt_fuse_add_our_plugins target)
  set(sources ${trt_fuse_ops})
  list(TRANSFORM sources APPEND /op.cpp)
  list(APPEND sources ops.cpp compiled_kernel/code.cpp compiled_kernel/formula.cpp
    compiled_kernel/op.cpp compiled_kernel/pointwise_convention.cpp
    compiled_kernel/tensor_convention.cpp)
  list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/)
  trt_fuse_add_plugin_library(${target} NAMESPACE trt_fuse SOURCES ${sources})
  target_link_libraries(${target} PRIVATE trt_fuse_kernels trt_fuse_options)
endfunction()

trt_fuse_add_our_plugins(trt_fuse_plugins)
add_library(trt_fuse::plugins ALIAS trt_fuse_plugins)
# The RPATH is where pip puts TensorRT, for a host that loads the plugins first.
set_target_properties(trt_fuse_plugins PROPERTIES
  EXPORT_NAME plugins INSTALL_RPATH "$ORIGIN/../../tensorrt_libs")

trt_fuse_add_library(trt_fuse_layer STATIC plugin_host/layer.cpp plugin_host/plugin_library.cpp)
target_link_libraries(trt_fuse_layer PUBLIC trt_fuse_tensorrt_headers)
trt_fuse_add_library(trt_fuse_host SHARED plugin_host/c_api.cpp plugin_host/memory_floor.cu)
target_link_libraries(trt_fuse_host PRIVATE trt_fuse_layer trt_fuse_gpu)

add_library(trt_fuse_options INTERFACE)
target_compile_features(trt_fuse_options INTERFACE cxx_std_20)
target_include_directories(trt_fuse_options INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(trt_fuse_options SYSTEM INTERFACE
  ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(trt_fuse_options INTERFACE
  $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>  # Debian 12's CMake doesn't know cuda_std_20
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
target_link_libraries(trt_fuse_options INTERFACE ${CMAKE_DL_LIBS})

# Targets that see TensorRT's interface link to this, which chooses the headers.
add_library(trt_fuse_tensorrt_headers INTERFACE)
if(TENSORRT_INCLUDE_DIR)
  if(NOT EXISTS "${TENSORRT_INCLUDE_DIR}/NvInferRuntime.h")
    message(FATAL_ERROR "TENSORRT_INCLUDE_DIR has no NvInferRuntime.h: ${TENSORRT_INCLUDE_DIR}")
  endif()
  target_include_directories(trt_fuse_tensorrt_headers SYSTEM INTERFACE ${TENSORRT_INCLUDE_DIR})
  target_compile_definitions(trt_fuse_tensorrt_headers INTERFACE TRT_FUSE_SDK_HEADERS)
endif()

function(trt_fuse_add_library target kind)
  add_library(${target} ${kind} ${ARGN})
  target_link_libraries(${target} PRIVATE trt_fuse_options)
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden
    CUDA_VISIBILITY_PRESET hidden
    CUDA_RUNTIME_LIBRARY Static)
  if(kind STREQUAL "SHARED")
    # nodelete: a registry keeps pointers to the creators after its host has closed the library.
    target_link_options(${target} PRIVATE LINKER:-z,nodelete LINKER:--no-undefined
      "LINKER:--version-script=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map")
  endif()
endfunction()

set(trt_fuse_ops add_layernorm geglu groupnorm softmax_cross_entropy transpose_layernorm
  CACHE INTERNAL "A folder for each")
list(TRANSFORM trt_fuse_ops APPEND /kernel.cu OUTPUT_VARIABLE kernels)

trt_fuse_add_library(trt_fuse_gpu STATIC device/gpu.cu)
trt_fuse_add_library(trt_fuse_kernels STATIC ${kernels}
  launch_rules/cross_entropy.cpp launch_rules/groupnorm.cpp launch_rules/layernorm.cpp)
target_link_libraries(trt_fuse_kernels PUBLIC trt_fuse_gpu)

function(trt_fuse_add_plugin_library target)
  set(sources ${trt_fuse_ops})
  list(TRANSFORM sources APPEND /op.cpp)
  list(APPEND sources compiled_kernel/code.cpp compiled_kernel/formula.cpp compiled_kernel/op.cpp
    compiled_kernel/pointwise_convention.cpp compiled_kernel/tensor_convention.cpp)
  list(APPEND sources ops.cpp tensorrt/adapter.cpp tensorrt/entry_points.cpp tensorrt/errors.cpp
    tensorrt/fields.cpp tensorrt/registry.cpp tensorrt/tensor.cpp)
  list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/)
  trt_fuse_add_library(${target} SHARED ${sources})
  target_link_libraries(${target} PRIVATE trt_fuse_kernels)
endfunction()

trt_fuse_add_plugin_library(trt_fuse_plugins)
target_link_libraries(trt_fuse_plugins PRIVATE trt_fuse_tensorrt_headers)
# Where pip puts TensorRT, for a host that loads the plugins first.
set_target_properties(trt_fuse_plugins PROPERTIES INSTALL_RPATH "$ORIGIN/../../tensorrt_libs")
add_library(trt_fuse::plugins ALIAS trt_fuse_plugins)

trt_fuse_add_library(trt_fuse_layer STATIC plugin_host/layer.cpp plugin_host/plugin_library.cpp)
target_link_libraries(trt_fuse_layer PUBLIC trt_fuse_tensorrt_headers)
trt_fuse_add_library(trt_fuse_host SHARED plugin_host/c_api.cpp plugin_host/memory_floor.cu)
target_link_libraries(trt_fuse_host PRIVATE trt_fuse_layer trt_fuse_gpu)

if(SKBUILD)
  install(TARGETS trt_fuse_plugins trt_fuse_host LIBRARY DESTINATION trt_fuse/plugins)
else()
  install(TARGETS trt_fuse_plugins)
endif()

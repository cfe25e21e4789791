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

include(../cmake/FindCutlass.cmake)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ops/ops.txt)
file(STRINGS ops/ops.txt ops REGEX "^[a-z]")
if(NOT CUTLASS_INCLUDE_DIR)
  list(FILTER ops EXCLUDE REGEX " cutlass$")
endif()
list(TRANSFORM ops REPLACE " .*" "")

# Lists the files of these names that the ops' folders have.
function(trt_fuse_op_sources result)
  set(found "")
  foreach(op IN LISTS ops)
    foreach(name IN LISTS ARGN)
      set(path "${CMAKE_CURRENT_SOURCE_DIR}/ops/${op}/${name}")
      if(EXISTS "${path}")
        list(APPEND found "${path}")
      endif()
    endforeach()
  endforeach()
  set(${result} ${found} PARENT_SCOPE)
endfunction()

trt_fuse_add_library(trt_fuse_gpu STATIC device/gpu.cu)
trt_fuse_op_sources(kernels kernel.cu launch_rule.cpp)
trt_fuse_add_library(trt_fuse_kernels STATIC ${kernels}
  gemm/launch_rule.cpp rows/launch_rule.cpp rows/row_layout.cpp)
target_link_libraries(trt_fuse_kernels PUBLIC trt_fuse_gpu)

if(CUTLASS_INCLUDE_DIR)
  add_library(trt_fuse_cutlass INTERFACE)
  target_include_directories(trt_fuse_cutlass SYSTEM INTERFACE ${CUTLASS_INCLUDE_DIR})
  target_compile_options(trt_fuse_cutlass INTERFACE
    $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
  target_link_libraries(trt_fuse_kernels PRIVATE trt_fuse_cutlass)

  # Code for sm_90a runs on no other GPU, so it is compiled apart, and only if Hopper is a target.
  if("${CMAKE_CUDA_ARCHITECTURES}" MATCHES "(^|;)(90|all|native)")
    trt_fuse_op_sources(kernels hopper.cu)
    trt_fuse_add_library(trt_fuse_hopper STATIC ${kernels} gemm/tensor_map.cpp)
    set_target_properties(trt_fuse_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
    target_compile_options(trt_fuse_hopper PRIVATE
      $<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a>)
    target_compile_definitions(trt_fuse_hopper PUBLIC TRT_FUSE_SM90A)
    target_link_libraries(trt_fuse_hopper PRIVATE trt_fuse_cutlass trt_fuse_gpu)
    target_link_libraries(trt_fuse_kernels PUBLIC trt_fuse_hopper)
  endif()
endif()

list(TRANSFORM ops PREPEND make_ OUTPUT_VARIABLE factories)
list(APPEND factories make_compiled_kernel)
list(TRANSFORM factories APPEND "()" OUTPUT_VARIABLE declarations)
list(JOIN factories ", " factories)
list(JOIN declarations ", " declarations)
configure_file(ops/library_ops.cpp.in library_ops.cpp @ONLY)

trt_fuse_op_sources(sources op.cpp)
foreach(name code formula op pointwise_convention tensor_convention)
  list(APPEND sources ${CMAKE_CURRENT_SOURCE_DIR}/jit/plugin/${name}.cpp)
endforeach()
set(trt_fuse_plugin_sources ${sources} ${CMAKE_CURRENT_BINARY_DIR}/library_ops.cpp CACHE INTERNAL "")

function(trt_fuse_add_our_plugins target)
  trt_fuse_add_plugin_library(${target} NAMESPACE trt_fuse SOURCES ${trt_fuse_plugin_sources})
  target_link_libraries(${target} PRIVATE trt_fuse_kernels trt_fuse_options)
endfunction()

trt_fuse_add_our_plugins(trt_fuse_plugins)
add_library(trt_fuse::plugins ALIAS trt_fuse_plugins)
# The RPATH is where pip puts TensorRT, for a host that loads the plugins first.
set_target_properties(trt_fuse_plugins PROPERTIES
  EXPORT_NAME plugins INSTALL_RPATH "$ORIGIN/../../tensorrt_libs")

trt_fuse_add_library(trt_fuse_layer STATIC harness/layer.cpp harness/plugin_library.cpp)
target_link_libraries(trt_fuse_layer PUBLIC trt_fuse_tensorrt_headers)
trt_fuse_add_library(trt_fuse_host SHARED harness/c_api.cpp harness/memory_floor.cu)
target_link_libraries(trt_fuse_host PRIVATE trt_fuse_layer trt_fuse_gpu)

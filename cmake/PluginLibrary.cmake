# What a project calls to build a plugin library, after find_package(trt_fuse) or add_subdirectory.

# enable_language(CUDA), with trt-fuse's choice of compiler and architectures where none was made.
# A macro, since a language can't be enabled inside a function.
macro(trt_fuse_enable_cuda)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
    # Machine code for every generation, since a driver older than nvcc can't compile its PTX.
    # sm_90's PTX serves GPUs that are newer than this list.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 89-real 90 100-real 120-real)
    if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
      list(APPEND CMAKE_CUDA_ARCHITECTURES 87-real)  # Jetson Orin runs no other GPU's machine code
    endif()
  endif()
  _trt_fuse_find_nvcc()
  enable_language(CUDA)
endmacro()

# trt_fuse_add_plugin_library(<target> NAMESPACE <name> [VERSION <version>] SOURCES <file>...)
#
# The sources define trt_fuse::library_ops(). The adapter is compiled into each library, so that it
# has that library's namespace, compiler and architectures, and shares no state with another.
function(trt_fuse_add_plugin_library target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "NAMESPACE;VERSION" SOURCES)
  set(call "trt_fuse_add_plugin_library(${target})")
  if(DEFINED arg_UNPARSED_ARGUMENTS OR DEFINED arg_KEYWORDS_MISSING_VALUES
     OR NOT DEFINED arg_NAMESPACE OR NOT DEFINED arg_SOURCES)
    message(FATAL_ERROR "${call} takes NAMESPACE <name> [VERSION <version>] SOURCES <file>...")
  endif()
  if(NOT DEFINED arg_VERSION)
    set(arg_VERSION 1)
  endif()
  foreach(keyword NAMESPACE VERSION)
    if(NOT arg_${keyword} MATCHES "^[A-Za-z0-9_.:-]+$")
      message(FATAL_ERROR "${call}: ${keyword} may hold only letters, digits and _ . : -")
    endif()
  endforeach()
  if(arg_NAMESPACE STREQUAL "trt_fuse" AND NOT PROJECT_NAME STREQUAL "trt_fuse")
    message(FATAL_ERROR "${call}: the NAMESPACE trt_fuse is taken. Choose one of your own.")
  endif()
  if(NOT CMAKE_CUDA_COMPILER_LOADED OR NOT CMAKE_CXX_COMPILER_LOADED)
    message(FATAL_ERROR
      "${call} needs the languages CXX and CUDA. Call trt_fuse_enable_cuda() before it.")
  endif()

  add_library(${target} SHARED ${arg_SOURCES})
  target_link_libraries(${target} PRIVATE trt_fuse::adapter)
  target_compile_definitions(${target} PRIVATE
    TRT_FUSE_PLUGIN_NAMESPACE="${arg_NAMESPACE}" TRT_FUSE_PLUGIN_VERSION="${arg_VERSION}")
  target_include_directories(${target} SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  _trt_fuse_choose_tensorrt_headers(${target} PRIVATE)
  _trt_fuse_keep_private(${target})
endfunction()

function(_trt_fuse_find_nvcc)
  include("${CMAKE_CURRENT_FUNCTION_LIST_DIR}/FindNvcc.cmake")
endfunction()

function(_trt_fuse_choose_tensorrt_headers target scope)
  if(TENSORRT_INCLUDE_DIR)
    if(NOT EXISTS "${TENSORRT_INCLUDE_DIR}/NvInferRuntime.h")
      message(FATAL_ERROR "TENSORRT_INCLUDE_DIR has no NvInferRuntime.h: ${TENSORRT_INCLUDE_DIR}")
    endif()
    target_include_directories(${target} SYSTEM ${scope} "${TENSORRT_INCLUDE_DIR}")
    target_compile_definitions(${target} ${scope} TRT_FUSE_SDK_HEADERS)
  endif()
endfunction()

# For code in a library that is loaded beside others: it brings its own CUDA runtime, and hides it.
function(_trt_fuse_keep_private target)
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden
    CUDA_VISIBILITY_PRESET hidden
    CUDA_RUNTIME_LIBRARY Static)
endfunction()

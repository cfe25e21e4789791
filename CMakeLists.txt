cmake_minimum_required(VERSION 3.25)
project(trt_fuse LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
include(cmake/PluginLibrary.cmake)
trt_fuse_enable_cuda()

set(TENSORRT_INCLUDE_DIR "" CACHE PATH "A TensorRT SDK's headers, to use in place of abi.h")
option(TRT_FUSE_TESTS "Build the C++ tests" OFF)

add_subdirectory(plugins)
include(cmake/Install.cmake)

if(PROJECT_IS_TOP_LEVEL AND (TRT_FUSE_TESTS OR TENSORRT_INCLUDE_DIR))
  function(trt_fuse_add_executable target)
    add_executable(${target} ${ARGN})
    target_link_libraries(${target} PRIVATE trt_fuse_options)
  endfunction()

  enable_testing()
  add_subdirectory(tests/native)
  if(TENSORRT_INCLUDE_DIR)
    add_subdirectory(tests/abi)
  endif()
endif()

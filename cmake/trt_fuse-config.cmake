# Read by find_package(trt_fuse).
if(CMAKE_VERSION VERSION_LESS 3.25)
  set(trt_fuse_FOUND FALSE)
  set(trt_fuse_NOT_FOUND_MESSAGE "trt-fuse needs CMake 3.25 or newer.")
  return()
endif()

cmake_policy(VERSION 3.25)
include("${CMAKE_CURRENT_LIST_DIR}/trt_fuse-adapter.cmake")
# trt_fuse::plugins, unless only the Development component was installed.
include("${CMAKE_CURRENT_LIST_DIR}/trt_fuse-library.cmake" OPTIONAL)
include("${CMAKE_CURRENT_LIST_DIR}/PluginLibrary.cmake")

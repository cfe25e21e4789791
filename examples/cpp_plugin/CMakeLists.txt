cmake_minimum_required(VERSION 3.25)
project(acme_plugins LANGUAGES CXX)

set(TRT_FUSE_CHECKOUT "" CACHE PATH "A checkout of trt-fuse, to use in place of an installed one")
if(TRT_FUSE_CHECKOUT)
  # EXCLUDE_FROM_ALL, or trt-fuse's own kernels would be compiled too.
  add_subdirectory("${TRT_FUSE_CHECKOUT}" trt_fuse EXCLUDE_FROM_ALL)
else()
  find_package(trt_fuse 0.1 REQUIRED)
endif()

trt_fuse_enable_cuda()
trt_fuse_add_plugin_library(acme_plugins NAMESPACE acme SOURCES rms_norm.cu)

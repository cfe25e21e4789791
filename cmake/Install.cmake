# Installs the libraries, and the CMake package that find_package(trt_fuse) reads.

# In a wheel, the folder of the libraries serves as the prefix.
if(SKBUILD)
  set(prefix trt_fuse/plugins/)
  install(TARGETS trt_fuse_plugins EXPORT trt_fuse-library LIBRARY DESTINATION ${prefix})
  install(TARGETS trt_fuse_host LIBRARY DESTINATION ${prefix})
else()
  set(prefix "")
  install(TARGETS trt_fuse_plugins EXPORT trt_fuse-library)
endif()
if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

set(headers ${prefix}include/trt_fuse)
set(sources ${prefix}share/trt_fuse)
set(package ${prefix}share/cmake/trt_fuse)
install(EXPORT trt_fuse-library NAMESPACE trt_fuse:: DESTINATION ${package})

# The component Development is all source, so it installs before anything is built.
install(DIRECTORY plugins/device plugins/tensorrt DESTINATION ${headers} COMPONENT Development
  FILES_MATCHING PATTERN *.h PATTERN *.cuh)
target_include_directories(trt_fuse_headers INTERFACE $<INSTALL_INTERFACE:${headers}>)
foreach(source IN LISTS trt_fuse_adapter_sources)
  cmake_path(GET source FILENAME name)
  install(FILES plugins/${source} DESTINATION ${sources} COMPONENT Development)
  target_sources(trt_fuse_adapter INTERFACE $<INSTALL_INTERFACE:${sources}/${name}>)
endforeach()
install(FILES plugins/exports.map DESTINATION ${sources} COMPONENT Development)
target_link_options(trt_fuse_adapter INTERFACE
  $<INSTALL_INTERFACE:LINKER:--version-script=$<INSTALL_PREFIX>/${sources}/exports.map>)
install(TARGETS trt_fuse_adapter trt_fuse_headers EXPORT trt_fuse-adapter COMPONENT Development)
install(EXPORT trt_fuse-adapter NAMESPACE trt_fuse:: DESTINATION ${package} COMPONENT Development)

include(CMakePackageConfigHelpers)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9]+(\\.[0-9]+)*" version "${version}")
write_basic_package_version_file(trt_fuse-config-version.cmake
  VERSION ${version} COMPATIBILITY SameMinorVersion)
install(FILES cmake/FindNvcc.cmake cmake/PluginLibrary.cmake cmake/trt_fuse-config.cmake
  "${PROJECT_BINARY_DIR}/trt_fuse-config-version.cmake"
  DESTINATION ${package} COMPONENT Development)

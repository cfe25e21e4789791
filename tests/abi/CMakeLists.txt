# A host built on the SDK's headers drives a library built on ours, and then one built on the SDK's.
block()
  set(TENSORRT_INCLUDE_DIR "")
  trt_fuse_add_our_plugins(trt_fuse_plugins_without_sdk)
endblock()

trt_fuse_add_executable(abi_layout layout.cpp)
target_link_libraries(abi_layout PRIVATE trt_fuse_tensorrt_headers)
add_test(NAME abi_layout COMMAND abi_layout)

trt_fuse_add_executable(abi_slots slots.cpp)
target_link_libraries(abi_slots PRIVATE trt_fuse_layer)
foreach(library trt_fuse_plugins_without_sdk trt_fuse_plugins)
  add_test(NAME abi_slots_of_${library} COMMAND abi_slots $<TARGET_FILE:${library}>)
endforeach()

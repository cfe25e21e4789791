# Sets CUTLASS_INCLUDE_DIR, unless it is set: to $CUTLASS_PATH's headers, or the nvidia-cutlass wheel's.

function(_trt_fuse_find_cutlass)
  find_program(Python_EXECUTABLE NAMES python3 python NO_CACHE)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "from importlib.metadata import distribution
print(distribution('nvidia-cutlass').locate_file('cutlass_library/source'))"
    OUTPUT_VARIABLE wheel OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_path(CUTLASS_INCLUDE_DIR cute/tensor.hpp HINTS ENV CUTLASS_PATH "${wheel}"
    PATH_SUFFIXES include NO_DEFAULT_PATH DOC "The headers of CUTLASS 4")
  if(CUTLASS_INCLUDE_DIR)
    return()
  endif()
  set(remedy "pip install --no-deps nvidia-cutlass, or set CUTLASS_INCLUDE_DIR.")
  if(SKBUILD)
    message(FATAL_ERROR "trt-fuse needs CUTLASS's headers: ${remedy}")
  endif()
  message(STATUS "No CUTLASS, so trt-fuse's library will lack attention and the matrix products: ${remedy}")
endfunction()

_trt_fuse_find_cutlass()

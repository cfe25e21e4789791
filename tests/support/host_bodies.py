"""Compiles the bodies of pointwise kernels for the CPU, so that they can be tested with no GPU."""

import ctypes
import subprocess
from unittest import mock

import numpy as np

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.pointwise import formulas
from trt_fuse.graph_passes.pointwise.lowering import lower

_CUDA_ON_THE_HOST = """
#include <math.h>
#include <stdint.h>
#include <string.h>
static float __uint_as_float(uint32_t u) { float x; memcpy(&x, &u, 4); return x; }
static uint32_t __float_as_uint(float x) { uint32_t u; memcpy(&u, &x, 4); return u; }
static float __fmul_rn(float x, float y) { return x * y; }
template <class T> T clamped(float x, T low, T high) {
  return x <= float(low) ? low : x >= float(high) ? high : T(x);
}
static int32_t __float2int_rz(float x) { return clamped<int32_t>(x, INT32_MIN, INT32_MAX); }
static int64_t __float2ll_rz(float x) { return clamped<int64_t>(x, INT64_MIN, INT64_MAX); }
static uint64_t __float2ull_rz(float x) { return clamped<uint64_t>(x, 0, UINT64_MAX); }
static float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
namespace trt_fuse {
template <int kDigits, int kLeastExponent, int kLimitExponent> struct Rounded {
  float value;
  explicit Rounded(float x) : value(x) {
    if (!isfinite(x) || x == 0) return;
    double const unit = ldexp(1, fmax(ilogbf(x), kLeastExponent) - kDigits);
    double const near = rint(x / unit) * unit;
    value = fabs(near) < ldexp(1, kLimitExponent) ? float(near) : copysignf(INFINITY, x);
  }
  operator float() const { return value; }
};
using Half = Rounded<10, -14, 16>;
using BFloat16 = Rounded<7, -126, 128>;
}
"""
_INSTEAD_OF_PTX = {
    "approximate_exp2": "(float x) { return flushed(exp2f(x)); }",
    "approximate_log2": "(float x) { return log2f(flushed(x)); }",
    "approximate_inverse": "(float x) { return flushed(1 / flushed(x)); }",
}
_C_TYPES = {dtypes.INT32: "int32_t", dtypes.INT64: "int64_t"}


def loop_over(structure, name, qualifier=""):
    """A function that applies the body to `n` elements. `p` holds the inputs, then the outputs."""
    inputs, outputs = structure.input_types, structure.output_types
    types = [_C_TYPES.get(dtype, "float") for dtype in (*inputs, *outputs)]
    names = [f"in{i}" for i in range(len(inputs))] + [f"out{i}" for i in range(len(outputs))]
    bound = "".join(f"{t}& {names[i]} = (({t}*)p[{i}])[i];" for i, t in enumerate(types))
    loop = f"for (long i = 0; i < n; ++i) {{ {bound}\n{lower(structure)} }}"
    return f'extern "C" {qualifier} void {name}(void** p, long n) {{ {loop} }}\n'


class HostBodies:
    """Undefined behaviour is reported on standard error."""

    def __init__(self, structures, folder):
        self._names = {s: f"group{i}" for i, s in enumerate(dict.fromkeys(structures))}
        with mock.patch.dict(formulas.HELPERS, _INSTEAD_OF_PTX):
            loops = [loop_over(structure, name) for structure, name in self._names.items()]
        source, library = folder / "bodies.cpp", folder / "bodies.so"
        source.write_text(_CUDA_ON_THE_HOST + "".join(loops))
        flags = ["-std=c++20", "-shared", "-fPIC", "-ffp-contract=off"]
        flags += ["-fsanitize=undefined,float-cast-overflow", "-fno-sanitize=null,alignment"]
        subprocess.run(["g++", *flags, source, "-o", library], check=True)
        self._library = ctypes.CDLL(str(library))

    def __call__(self, structure, inputs):
        def held(dtype):
            return dtypes.to_numpy(dtype) if dtype in _C_TYPES else np.float32

        pairs = zip(np.broadcast_arrays(*inputs), structure.input_types, strict=True)
        sources = [np.array(array, held(dtype), order="C") for array, dtype in pairs]
        results = [np.empty(sources[0].shape, held(dtype)) for dtype in structure.output_types]
        addresses = [array.ctypes.data for array in (*sources, *results)]
        pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        self._library[self._names[structure]](pointers, ctypes.c_long(sources[0].size))
        with np.errstate(over="ignore", invalid="ignore"):
            types = map(dtypes.to_numpy, structure.output_types)
            return [array.astype(dtype) for array, dtype in zip(results, types, strict=True)]

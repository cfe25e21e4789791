"""Each op's C++, compiled for the CPU, against NumPy and ONNX Runtime."""

import functools

import numpy as np
import pytest

from support.graphs import run
from support.host_bodies import HostBodies, loop_over
from support.pointwise_cases import CASES, FLOATS, cases_of
from trt_fuse.graph_passes.pointwise.lowering import lower
from trt_fuse.graph_passes.pointwise.ops import OPS
from trt_fuse.graph_passes.pointwise.programs import function_structure, read_function
from trt_fuse.graph_passes.pointwise.sensitivity import has_inexact_jump
from trt_fuse.plugins.jit import nvrtc


def structure_of(text, *types):
    return function_structure(read_function(text), [(dtype, ("n",)) for dtype in types])


@pytest.fixture(scope="module")
def on_the_host(tmp_path_factory):
    return HostBodies([case.structure for case in CASES], tmp_path_factory.mktemp("bodies"))


@pytest.mark.parametrize("op", sorted(OPS))
def test_an_op_is_right_and_defined_for_the_hardest_operands(op, on_the_host, capfd):
    for case in cases_of(op):
        case.check(functools.partial(on_the_host, case.structure))
    assert "runtime error" not in capfd.readouterr().err


def test_ordinary_operands_give_what_onnx_runtime_gives(on_the_host):
    newer = {"BitCast", "Expm1", "GeGLU", "Log1p", "SwiGLU"}
    rng, compared = np.random.default_rng(0), set()
    for case in CASES:
        types = {"uint32"} if case.op == "BitShift" else {"float", "int32", "bool"}
        is_float = case.types[0] in FLOATS
        is_newer = case.op in newer or (case.node == "Mod(a, b)" and is_float)
        has_no_kernel = case.op == "PRelu" and not is_float
        if is_newer or has_no_kernel:
            continue
        if not types.issuperset((*case.types, case.result)) or case.types == ("bool",) * 3:
            continue
        signs = [-1, 1] if case.types[0] != "uint32" and case.op != "Pow" else [1]
        operands = [
            (rng.uniform(0 if is_float or a.dtype == bool else 1, 4, 200) * rng.choice(signs, 200))
            .round(0 if a.dtype == bool else 3)
            .astype(a.dtype)
            for a in case.operands()
        ]
        (expected,) = run(case.model(opset=24), dict(zip("abc", operands, strict=False)))
        actual = case.run(functools.partial(on_the_host, case.structure), operands)
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-6, err_msg=str(case), strict=True)
        compared.add(case.op)
    assert compared == OPS.keys() - newer


def test_nvrtc_compiles_every_formula():
    by_formula = {(case.node, case.exponent, case.result in FLOATS[1:]): case for case in CASES}
    loops = [
        loop_over(case.structure, f"group{index}", "__global__")
        for index, case in enumerate(by_formula.values())
    ]
    source = nvrtc.Source('#include "prelude.cuh"\n' + "".join(loops), "all.cu", "group0")
    assert nvrtc.compile_source(source, 75)["ptx"].count(".entry group") == len(loops)


def test_an_explicit_cast_rounds_and_other_half_arithmetic_does_not(tmp_path):
    rounded = structure_of("(x) => (y) { h = Cast<to=10>(x) y = Cast<to=1>(h) }", "float32")
    summed = structure_of("(x, b) => (y) { s = Add(x, b) y = Sub(s, b) }", "float16", "float16")
    kernel = HostBodies([rounded, summed], tmp_path)
    x = np.array([1 + 2**-11, 1 + 3 * 2**-11, 65520, 3e-8], np.float32)
    assert kernel(rounded, [x])[0].tolist() == [1, 1 + 2**-9, np.inf, 2**-24]
    assert kernel(summed, [np.float16([0.25]), np.float16([4096])])[0].tolist() == [0.25]


@pytest.mark.parametrize(
    ("after", "dtype", "is_cheap", "may_jump"),
    [
        ("y = Mul(s, x)", "float16", True, False),
        ("y = Mul(s, x)", "float32", False, False),
        ("y = Cast<to=10>(s)", "float32", True, False),
        ("y = Cast<to=1>(s)", "float16", False, False),
        ("m = Mul(s, x) y = Floor(m)", "float16", False, True),
        ("m = Less(s, x) y = Where(m, x, s)", "float16", False, True),
        ("m = Mul(x, x) f = Floor(m) y = Add(f, s)", "float16", True, False),
    ],
)
def test_cheap_forms_serve_only_smooth_results_in_16_bits(after, dtype, is_cheap, may_jump):
    structure = structure_of(f"(x) => (y) {{ s = Sigmoid(x) {after} }}", dtype)
    assert ("approx" in lower(structure), has_inexact_jump(structure)) == (is_cheap, may_jump)

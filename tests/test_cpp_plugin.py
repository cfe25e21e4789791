"""A C++ author's own plugin library: examples/cpp_plugin, built outside the checkout."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support import lean_runtimes
from support.cmake import EXAMPLE, ONE_ARCHITECTURE, build_example, cmake, configure
from support.kernels import FP16, FP32, Placed, addresses, floats, normal
from support.lean_runtimes import DLOPEN, IMPORT, LOAD
from trt_fuse.errors import TrtFuseError
from trt_fuse.plugins.gpu import current_gpu
from trt_fuse.plugins.harness import accuracy
from trt_fuse.plugins.harness.host_api import PluginDeclined
from trt_fuse.plugins.harness.numpy_run import run_plugin
from trt_fuse.plugins.host import Layer, TensorSpec
from trt_fuse.plugins.library import COMPILED_OP, library_path
from trt_fuse.plugins.ops import BY_PLUGIN, evaluate

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """The package, installed from a copy of the checkout that is then deleted, and moved."""
    folder = tmp_path_factory.mktemp("package")
    source = folder / "source"
    for name in ("cmake", "plugins"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("CMakeLists.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, source)
    cmake("-S", source, "-B", source / "build", ONE_ARCHITECTURE)
    cmake("--install", source / "build", "--component", "Development", "--prefix", folder / "first")
    shutil.rmtree(source)
    return (folder / "first").rename(folder / "moved here")


@pytest.fixture(scope="module")
def standalone(prefix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("standalone")
    return build_example(folder, f"-DCMAKE_PREFIX_PATH={prefix}", ONE_ARCHITECTURE)


@pytest.fixture(scope="module")
def with_subproject(tmp_path_factory):
    """With the default architectures, so on sm_90 its launches overlap."""
    folder = tmp_path_factory.mktemp("subproject")
    return build_example(folder, f"-DTRT_FUSE_CHECKOUT={ROOT}", "-DCMAKE_BUILD_TYPE=Release")


@pytest.fixture(params=["standalone", pytest.param("with_subproject", marks=pytest.mark.slow)])
def library(request):
    return request.getfixturevalue(request.param)


def rms_norm(library, shape=(3, 8), dtype=FP32, weight=None, **attributes):
    inputs = [TensorSpec(shape, dtype), weight or TensorSpec(shape[-1:], dtype)]
    return Layer("RmsNorm", attributes, inputs, library=library)


def test_the_host_builds_and_reloads_the_plugin_without_a_gpu(library):
    layer = rms_norm(library, (2, 3, 8), FP16, epsilon=0.25)
    assert layer.outputs == [TensorSpec((2, 3, 8), FP16)]
    assert layer.serialized_fields == {"epsilon": 0.25, "format_version": 1}


def test_the_op_s_refusals_reach_the_host(standalone):
    with pytest.raises(TrtFuseError, match="RmsNorm: epsilon must be 0 or more"):
        rms_norm(standalone, epsilon=-1.0)
    with pytest.raises(TrtFuseError, match="RmsNorm: weight must have one element for each"):
        rms_norm(standalone, weight=TensorSpec((7,), FP32))
    with pytest.raises(PluginDeclined):
        rms_norm(standalone, weight=TensorSpec((8,), FP16))


def test_each_library_has_only_its_own_ops(standalone):
    inputs = [TensorSpec((3, 8), FP32)]
    assert Layer("GeGLU", {}, inputs).outputs == [TensorSpec((3, 4), FP32)]
    with pytest.raises(TrtFuseError, match="no op named GeGLU"):
        Layer("GeGLU", {}, inputs, library=standalone)
    with pytest.raises(TrtFuseError, match="no op named RmsNorm"):
        rms_norm(library_path())


def test_only_the_entry_points_are_exported(library):
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    exported = {line.split()[-1] for line in listing.splitlines()}
    assert exported == {"getCreators", "setLoggerFinder", "trt_fuse_set_error_handler"}
    assert b"libcudart.so" not in library.read_bytes()


@pytest.mark.slow
def test_the_subproject_compiles_none_of_our_kernels(with_subproject):
    compiled = {path.name for path in with_subproject.parent.rglob("*.cu.o")}
    assert compiled == {"rms_norm.cu.o", "gpu.cu.o"}


def test_the_installed_files_include_only_each_other(prefix):
    folders = (prefix / "include/trt_fuse", prefix / "share/trt_fuse")
    text = "".join(path.read_text() for folder in folders for path in folder.rglob("*.*"))
    included = set(re.findall(r'#include "(.*)"', text))
    assert "tensorrt/op.h" in included
    assert [name for name in included if not (folders[0] / name).is_file()] == []


# ---- In TensorRT's real registries ----

BOTH = {"acme": ["RmsNorm"], "trt_fuse": sorted([*BY_PLUGIN, COMPILED_OP])}
LIST = """result = {
    space: sorted(c.name for c in registry.all_creators if c.plugin_namespace == space)
    for space in ("acme", "trt_fuse")
}"""
GLOBAL = "import ctypes; ctypes.CDLL(LIBRARY, ctypes.RTLD_GLOBAL)"


@lean_runtimes.each
@pytest.mark.parametrize(
    ("first", "second"), [(LOAD, DLOPEN), (GLOBAL, LOAD)], ids=["load_library", "global dlopen"]
)
@pytest.mark.parametrize("order", [1, -1], ids=["theirs first", "ours first"])
def test_it_registers_beside_ours(runtime, library, first, second, order):
    one, other = [f"LIBRARY = {str(path)!r}" for path in (library, library_path())][::order]
    assert lean_runtimes.run(runtime, IMPORT, one, first, other, second, LIST)[0] == BOTH


@lean_runtimes.each
def test_both_can_be_preloaded(runtime, standalone):
    variables = {
        "LD_PRELOAD": f"{standalone}:{library_path()}",
        "LD_LIBRARY_PATH": str(runtime / "tensorrt_lean_libs"),
    }
    assert lean_runtimes.run(runtime, IMPORT, LIST, **variables)[0] == BOTH


@lean_runtimes.each
def test_tensorrt_creates_it_in_its_own_namespace(runtime, library):
    create = """
assert registry.get_creator("RmsNorm", "1", "trt_fuse") is None
creator = registry.get_creator("RmsNorm", "1", "acme")
plugin = creator.create_plugin("layer", trt.PluginFieldCollection([]), trt.TensorRTPhase.BUILD)
core = plugin.get_capability_interface(trt.PluginCapabilityType.CORE)
result = [core.plugin_name, core.plugin_version, core.plugin_namespace]"""
    steps = [IMPORT, GLOBAL, f"LIBRARY = {str(library)!r}", DLOPEN, create]
    assert lean_runtimes.run(runtime, *steps)[0] == ["RmsNorm", "1", "acme"]


# ---- The CMake function ----


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("SOURCES op.cpp", "takes NAMESPACE <name>"),
        ("op.cpp NAMESPACE acme", "takes NAMESPACE <name>"),
        ('NAMESPACE "a b" SOURCES op.cpp', "NAMESPACE may hold only letters"),
        ("NAMESPACE trt_fuse SOURCES op.cpp", "NAMESPACE trt_fuse is taken"),
        ("NAMESPACE acme SOURCES op.cpp", r"Call trt_fuse_enable_cuda\(\) before it"),
    ],
)
def test_a_wrong_call_is_explained(prefix, tmp_path, arguments, words):
    call = f"trt_fuse_add_plugin_library(mine {arguments})"
    with pytest.raises(RuntimeError, match=words):
        configure(tmp_path, prefix, "find_package(trt_fuse REQUIRED)", call, languages="NONE")


def test_another_minor_version_is_not_found(prefix, tmp_path):
    with pytest.raises(RuntimeError, match=r'compatible with requested version "0\.0"'):
        configure(tmp_path, prefix, "find_package(trt_fuse 0.0 REQUIRED)")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="CMake alone looks for nvcc on PATH")
def test_two_libraries_in_a_project_that_enables_cuda_itself(prefix, tmp_path):
    (tmp_path / "NvInferRuntime.h").touch()
    (tmp_path / "op.cpp").touch()
    build = configure(
        tmp_path,
        prefix,
        "find_package(trt_fuse REQUIRED)",
        "trt_fuse_add_plugin_library(one NAMESPACE a SOURCES op.cpp)",
        f'set(TENSORRT_INCLUDE_DIR "{tmp_path}")',
        "trt_fuse_add_plugin_library(two NAMESPACE b.c VERSION 2 SOURCES op.cpp)",
        "set_target_properties(two PROPERTIES CUDA_ARCHITECTURES 89)",
        languages="CXX CUDA",
    )
    entries = json.loads((build / "compile_commands.json").read_text())
    one, two = (entry["command"] for entry in entries if entry["file"].endswith("gpu.cu"))
    assert re.findall(r"-DTRT_FUSE_(\S+)", one) == [
        r"PLUGIN_NAMESPACE=\"a\"",
        r"PLUGIN_VERSION=\"1\"",
    ]
    assert re.findall(r"-DTRT_FUSE_(\S+)", two) == [
        r"PLUGIN_NAMESPACE=\"b.c\"",
        r"PLUGIN_VERSION=\"2\"",
        "SDK_HEADERS",
    ]
    assert "compute_89" in two  # the adapter asks its own code which architecture runs


@pytest.mark.parametrize(("processor", "extra"), [("x86_64", []), ("aarch64", ["87-real"])])
def test_the_default_has_machine_code_for_each_generation(tmp_path, monkeypatch, processor, extra):
    monkeypatch.delenv("CUDAARCHS", raising=False)
    build = configure(
        tmp_path,
        "",
        f'include("{ROOT}/cmake/PluginLibrary.cmake")',
        f"set(CMAKE_SYSTEM_PROCESSOR {processor})",
        "trt_fuse_enable_cuda()",
        'file(WRITE ${CMAKE_BINARY_DIR}/chosen "${CMAKE_CUDA_ARCHITECTURES}")',
    )
    common = ["75-real", "80-real", "89-real", "90", "100-real", "120-real"]
    assert (build / "chosen").read_text().split(";") == [*common, *extra]


@pytest.mark.slow
def test_a_subproject_still_offers_our_library(tmp_path):
    build = configure(
        tmp_path,
        "",
        f'add_subdirectory("{ROOT}" trt_fuse)',
        "file(GENERATE OUTPUT ours CONTENT $<TARGET_FILE_NAME:trt_fuse::plugins>)",
    )
    assert (build / "ours").read_text() == library_path().name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ops", "words"),
    [
        ("make_op<RmsNorm>, make_op<RmsNorm>", "two ops are named RmsNorm"),
        ("[]() -> std::unique_ptr<Op> { throw 7; }", "it threw something other than"),
    ],
    ids=["same name", "throws"],
)
def test_a_faulty_list_of_ops_is_reported_and_offers_none(prefix, tmp_path, capfd, ops, words):
    source = (EXAMPLE / "rms_norm.cu").read_text()
    (tmp_path / "op.cu").write_text(source.replace("make_op<RmsNorm>", ops))
    build = configure(
        tmp_path,
        prefix,
        "find_package(trt_fuse REQUIRED)",
        "set(CMAKE_CUDA_ARCHITECTURES 75-virtual)",
        "trt_fuse_enable_cuda()",
        "trt_fuse_add_plugin_library(faulty NAMESPACE acme SOURCES op.cu)",
    )
    cmake("--build", build)
    with pytest.raises(TrtFuseError, match="no op named RmsNorm"):
        rms_norm(build / "libfaulty.so")
    assert f"[trt-fuse] library_ops: {words}" in capfd.readouterr().err


# ---- On a GPU ----


@pytest.mark.gpu
@floats
@pytest.mark.parametrize("shape", [(1,), (5, 33), (2, 3, 256), (300, 4099), (0, 8), (4, 0)])
def test_it_agrees_with_numpy(library, dtype, shape):
    current_gpu()
    x, weight = normal(shape, dtype, scale=3), normal(shape[-1:], dtype, seed=1)
    layer = rms_norm(library, shape, dtype, epsilon=0.5)
    inputs = [Placed(spec).write(a) for spec, a in zip(layer.inputs, (x, weight), strict=True)]
    output = Placed(layer.outputs[0])
    layer.enqueue(addresses(inputs), [output.address], 0, 0)

    wide = x.astype(np.float64)
    mean_square = (wide**2).sum(-1, keepdims=True) / max(shape[-1], 1)
    expected = wide / np.sqrt(mean_square + 0.5) * weight.astype(np.float64)
    assert not accuracy.disagreement(output.read(), expected)


@pytest.mark.gpu
def test_our_plugins_still_run_beside_it(library):
    current_gpu()
    rms_norm(library)
    x = normal((4, 16), FP32)
    (actual,), (expected,) = run_plugin("GeGLU", {}, [x]), evaluate("GeGLU", {}, [x])
    assert not accuracy.disagreement(actual, expected)

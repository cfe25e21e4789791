"""The plugins in TensorRT's real registries, 10 and 11. Each test is a process of its own."""

import pytest

from support import lean_runtimes
from support.kernels import FP16
from support.lean_runtimes import DLOPEN, IMPORT, LOAD, run
from support.ops import OP_CASES
from trt_fuse.graph_passes.fusions.registry import ALL, OPT_IN
from trt_fuse.plugins.library import COMPILED_OP, library_path
from trt_fuse.plugins.ops import BY_PLUGIN, evaluate

pytestmark = lean_runtimes.each

REGISTER = "from trt_fuse.plugins.library import register; register(trt)"
LIST = "result = [c.name for c in registry.all_creators if c.plugin_namespace == 'trt_fuse']"


@pytest.mark.parametrize(
    "steps",
    [
        [IMPORT, LOAD, "assert handle is not None"],
        [IMPORT, DLOPEN],
        [IMPORT, REGISTER, REGISTER],
        [IMPORT, LOAD, LOAD, DLOPEN],
        [IMPORT, DLOPEN, LOAD, REGISTER],
        [DLOPEN, IMPORT, REGISTER],
        [IMPORT, LOAD, "registry.deregister_library(handle)", REGISTER],
        [IMPORT, "import ctypes, _ctypes; _ctypes.dlclose(ctypes.CDLL(LIBRARY)._handle)"],
    ],
    ids=["load_library", "dlopen", "twice", "load twice", "every way", "early", "again", "dlclose"],
)
def test_each_way_of_loading_registers_each_plugin_once(runtime, steps):
    names, _ = run(runtime, *steps, LIST)
    assert sorted(names) == sorted([*BY_PLUGIN, COMPILED_OP])


def test_nothing_is_registered_until_the_library_is_loaded(runtime):
    assert run(runtime, IMPORT, LIST)[0] == []


def test_preloading_finds_tensorrt_by_name(runtime):
    libraries = str(runtime / "tensorrt_lean_libs")
    names, _ = run(runtime, IMPORT, LIST, LD_PRELOAD=str(library_path()), LD_LIBRARY_PATH=libraries)
    assert sorted(names) == sorted([*BY_PLUGIN, COMPILED_OP])


def test_a_second_copy_of_the_library_is_harmless(runtime, tmp_path):
    copy = tmp_path / "copy.so"
    copy.write_bytes(library_path().read_bytes())
    names, _ = run(runtime, IMPORT, DLOPEN, f"LIBRARY = {str(copy)!r}", DLOPEN, LOAD, LIST)
    assert sorted(names) == sorted([*BY_PLUGIN, COMPILED_OP])


def create(op, fields=""):
    return f"""
import numpy as np
creator = registry.get_creator({op!r}, "1", "trt_fuse")
fields = [{fields}]
plugin = creator.create_plugin("layer", trt.PluginFieldCollection(fields), trt.TensorRTPhase.BUILD)
"""


def plugin_field(name, value):
    if isinstance(value, str):
        return f"trt.PluginField({name!r}, {value.encode()!r}, trt.PluginFieldType.CHAR)"
    return f"trt.PluginField({name!r}, np.int32([{value}]), trt.PluginFieldType.INT32)"


@pytest.mark.parametrize("fusion", [*ALL, *OPT_IN], ids=lambda fusion: fusion.op)
def test_each_plugin_is_created_and_asks_for_what_its_pass_writes(runtime, fusion):
    describe = """
kinds = [getattr(trt.PluginCapabilityType, name) for name in ("CORE", "BUILD", "RUNTIME")]
core, build, execution = map(plugin.get_capability_interface, kinds)
result = {
    "identity": [core.plugin_name, core.plugin_version, core.plugin_namespace],
    "kinds": [part.interface_info.kind for part in (plugin, core, build, execution)],
    "outputs": build.num_outputs,
    "fields": {field.name: field.type.name for field in creator.field_names},
}"""
    cases = OP_CASES[fusion.op]
    required = cases.required_attributes(4)
    outputs = evaluate(fusion.op, required, cases.make_inputs((1, 32, 2, 2), FP16))
    needed = ", ".join(plugin_field(name, value) for name, value in required.items())
    field_types = {int: "INT32", float: "FLOAT32", str: "CHAR"}
    assert run(runtime, IMPORT, LOAD, create(fusion.op, needed), describe)[0] == {
        "identity": [fusion.op, "1", "trt_fuse"],
        "kinds": ["PLUGIN", "PLUGIN_V3ONE_CORE", "PLUGIN_V3ONE_BUILD", "PLUGIN_V3ONE_RUNTIME"],
        "outputs": len(outputs),
        "fields": {name: field_types[kind] for name, kind in fusion.attributes.items()},
    }


def test_fields_reach_the_plugin(runtime):
    fields = plugin_field("extra_output", "softmax")
    count = "result = plugin.get_capability_interface(trt.PluginCapabilityType.BUILD).num_outputs"
    assert run(runtime, IMPORT, LOAD, create("SoftmaxCrossEntropy", fields), count)[0] == 2


def test_a_bad_field_gives_no_plugin_and_a_message(runtime):
    fields = plugin_field("reduction", "max")
    refused, errors = run(
        runtime, IMPORT, LOAD, create("SoftmaxCrossEntropy", fields), "result = plugin is None"
    )
    assert refused
    assert "[trt-fuse] SoftmaxCrossEntropy: attribute 'reduction' must be one of" in errors

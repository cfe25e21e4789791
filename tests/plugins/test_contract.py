"""Each op in ops.txt has all of its parts, and its C++ plugin agrees with its spec."""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.kernels import FP16
from support.op_cases import layer_norm
from support.ops import OP_CASES
from trt_fuse.bench.cases import CASES
from trt_fuse.errors import TrtFuseError
from trt_fuse.graph_passes.fusions.registry import ALL, OPT_IN
from trt_fuse.plugins.harness.host_api import PluginDeclined
from trt_fuse.plugins.harness.numpy_run import specs_of
from trt_fuse.plugins.host import Format, Layer
from trt_fuse.plugins.ops import SPECS
from trt_fuse.plugins.ops.groupnorm.spec import MAX_HWC8_CHANNELS

ROOT = Path(__file__).parents[2]

each_op = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)


def inputs_of_rank(spec, rank, batch=32):
    shape = (batch, 32, *[1] * (rank - 3), 32)[:rank]
    return specs_of(OP_CASES[spec.plugin].make_inputs(shape, FP16), Format.LINEAR)


def layer_of(spec, inputs):
    attributes = OP_CASES[spec.plugin].required_attributes(len(inputs[0].shape))
    return Layer(spec.plugin, attributes, inputs)


def attribute_error(spec, name, value):
    """The plugin reads its attributes first, so with no inputs a valid one fails on their count."""
    attributes = OP_CASES[spec.plugin].required_attributes(1) | {name: value}
    with pytest.raises(TrtFuseError) as caught:
        Layer(spec.plugin, attributes, [])
    return None if "inputs don't match" in str(caught.value) else str(caught.value)


def test_the_list_names_every_folder_of_an_op():
    assert {path.parent.name for path in ROOT.glob("plugins/ops/*/op.cpp")} == set(SPECS)
    assert [spec.name for spec in SPECS.values()] == list(SPECS)


def test_importing_the_specs_loads_nothing_heavy():
    program = "import sys, trt_fuse.plugins.ops; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"cuda", "onnx", "onnxruntime", "torch"} & set(loaded)


@each_op
def test_the_plugin_has_the_attributes_and_defaults_of_the_spec(spec):
    fields = layer_of(spec, inputs_of_rank(spec, 4)).serialized_fields
    del fields["format_version"]
    stored_as = {int: np.int32, float: np.float32, str: str}
    defaults = spec.defaults | OP_CASES[spec.plugin].required_attributes(4)
    expected = {name: stored_as[type(value)](value) for name, value in defaults.items()}
    assert repr(fields) == repr(expected)  # so that order and types count


@each_op
def test_the_plugin_takes_exactly_the_values_that_the_spec_allows(spec):
    for name, attribute in spec.attributes.items():
        if attribute.choices:
            listed = attribute_error(spec, name, "?").partition("one of ")[2]
            assert listed == ", ".join(attribute.choices)
        elif attribute.bounds:
            low, high = map(type(attribute.default), attribute.bounds)
            beyond = [low - 1, high + 1]
            if isinstance(low, float):
                with np.errstate(over="ignore"):
                    beyond = [*np.nextafter(*np.float32([[low, high], [-np.inf, np.inf]])), np.nan]
            assert [attribute_error(spec, name, value) for value in (low, high)] == [None, None]
            for value in beyond:
                assert not attribute.accepts(value)
                assert name in attribute_error(spec, name, value)


@each_op
def test_the_plugin_takes_exactly_the_ranks_of_the_spec(spec):
    for rank in spec.ranks:
        assert layer_of(spec, inputs_of_rank(spec, rank)).outputs
    # One rank lower: the inputs that have a batch axis lose it.
    inputs, larger = (inputs_of_rank(spec, spec.min_rank, batch) for batch in (32, 64))
    lower = [
        tensor if tensor == other else dataclasses.replace(tensor, shape=tensor.shape[1:])
        for tensor, other in zip(inputs, larger, strict=True)
    ]
    with pytest.raises(TrtFuseError, match=r"ax[ei]s|rank"):
        layer_of(spec, lower)


def test_groupnorm_takes_hwc8_up_to_the_channels_of_its_spec():
    def layer(channels):
        inputs = layer_norm((1, channels, 2, 2), layout=Format.HWC8)
        return Layer("GroupNorm", {"groups": 1}, inputs)

    assert layer(MAX_HWC8_CHANNELS).outputs[0].format == Format.HWC8
    with pytest.raises(PluginDeclined):
        layer(MAX_HWC8_CHANNELS + 1)


@each_op
def test_the_reference_takes_every_attribute_and_gives_the_plugins_shapes(spec):
    parameters = inspect.signature(spec.reference).parameters.values()
    keywords = {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY}
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
    assert takes_any or keywords == dict.fromkeys(spec.attributes, inspect.Parameter.empty)
    cases = OP_CASES[spec.plugin]
    inputs = cases.make_inputs((2, 96, 3, 4), FP16)
    outputs = Layer(spec.plugin, cases.attributes, specs_of(inputs, Format.LINEAR)).outputs
    assert [y.shape for y in spec.evaluate(cases.attributes, inputs)] == [y.shape for y in outputs]


@each_op
def test_it_has_a_fusion(spec):
    (fusion,) = (f for f in (OPT_IN if spec.opt_in else ALL) if f.name == spec.name)
    assert fusion.op == spec.plugin
    assert fusion.attributes == {name: type(value) for name, value in spec.defaults.items()}


@each_op
def test_it_has_a_pytorch_operator(spec):
    torch = pytest.importorskip("torch")
    pytest.importorskip("trt_fuse.torch")
    for argument in getattr(torch.ops.trt_fuse, spec.name).default._schema.arguments:
        # `ignore_index` has PyTorch's own default.
        if (
            argument.name in spec.defaults.keys() - {"ignore_index"}
            and argument.has_default_value()
        ):
            assert argument.default_value == spec.defaults[argument.name]


@each_op
def test_it_has_benchmark_cases_and_a_test_over_2_to_the_31_elements(spec):
    assert {case.op for case in CASES if case.fusion == spec.name} == {spec.plugin}
    assert OP_CASES[spec.plugin].large


@each_op
def test_it_has_a_section_in_the_docs(spec):
    pages = "\n".join(path.read_text() for path in ROOT.glob("docs/**/*.md"))
    sections = re.split(r"^(?=#+ )", pages, flags=re.MULTILINE)
    words = [spec.plugin, *(f"`{name}`" for name in spec.attributes)]
    assert any(all(word in section for word in words) for section in sections), words
    assert f"`{spec.name}`" in (ROOT / "docs/pytorch.md").read_text()

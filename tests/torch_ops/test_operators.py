"""All of the operators that needs no GPU."""

import ctypes

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from support.torch_cases import C, X
from support.torch_ops import (
    CASES,
    COMPILED,
    LAYOUTS,
    PAIR_SUMS,
    PLAIN,
    REFUSALS,
    AllCases,
    Case,
    first_case,
    ops,
)
from trt_fuse import InputError
from trt_fuse.plugins.host import Format, Layer
from trt_fuse.plugins.ops import BY_PLUGIN, evaluate
from trt_fuse.torch import launch, make_operator
from trt_fuse.torch.call import Call

cases = pytest.mark.parametrize("case", CASES, ids=str)


def declarations(base=Call):
    for declared in base.__subclasses__():
        yield from declarations(declared)
        if "name" in vars(declared):
            yield declared


def call_of(case, inputs):
    (declared,) = (declared for declared in declarations() if declared.name == case.name)
    return declared(*inputs, **case.options)


def test_every_plugin_has_an_operator_with_a_case():
    assert {declared.plugin for declared in declarations()} >= set(BY_PLUGIN)
    assert {case.name for case in CASES} == set(PLAIN)


@pytest.fixture
def launches(monkeypatch):
    """Real layers, whose kernels are the float64 reference on the memory that they are given."""
    seen = []

    def view(spec, address):
        memory = (ctypes.c_char * spec.nbytes).from_address(address)
        array = np.frombuffer(memory, spec.dtype).reshape(spec.stored_shape)
        return np.moveaxis(array, -1, 1) if spec.format == Format.HWC8 else array

    def run(case, inputs):
        call = call_of(case, inputs)

        def enqueue(layer, sources, targets, workspace, stream):
            seen.append((layer, sources))
            assert bool(workspace) == bool(layer.workspace_bytes)
            arrays = list(map(view, layer.inputs, sources))
            results = evaluate(call.plugin, call.attributes(), arrays)
            for spec, address, result in zip(layer.outputs, targets, results, strict=True):
                view(spec, address)[...] = result

        monkeypatch.setattr(Layer, "enqueue", enqueue)
        outputs = launch.checked_outputs(call)
        launch.enqueue(call, outputs, stream=0)
        return outputs

    run.seen = seen
    return run


@pytest.mark.parametrize("case", [case for case in CASES if case.name not in COMPILED], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_the_plugin_is_shown_each_layout_as_it_is(case, dtype, launches):
    for layout in LAYOUTS.values():
        inputs = list(map(layout, case.inputs(dtype)))
        case.assert_right(launches(case, inputs), inputs)


@pytest.mark.parametrize("case", [case for case in CASES if case.name in COMPILED], ids=str)
def test_a_compiled_plugin_writes_what_the_operator_allocates(case, monkeypatch):
    layers = []
    monkeypatch.setattr(Layer, "enqueue", lambda layer, *_: layers.append(layer))
    call = call_of(case, case.inputs(torch.float16))
    outputs = launch.checked_outputs(call)
    launch.enqueue(call, outputs, stream=0)
    described = [(spec.shape, spec.dtype) for spec in layers[0].outputs]
    assert described == [(y.shape, np.float16) for y in outputs]


@pytest.mark.parametrize(
    "case", [first_case("transpose_layernorm"), first_case("groupnorm")], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_channels_last_is_not_copied_and_its_layer_is_kept(case, dtype, launches):
    inputs = list(map(LAYOUTS["channels_last"], case.inputs(dtype)))
    (y,), _ = launches(case, inputs), launches(case, inputs)
    (layer, addresses), (second_layer, _) = launches.seen
    assert (layer.inputs[0].format, addresses[0]) == (Format.HWC8, inputs[0].data_ptr())
    assert second_layer is layer
    assert y.is_contiguous(memory_format=torch.channels_last) == (case.name == "groupnorm")


@pytest.mark.parametrize("channels", [4096, 4104])
def test_groupnorm_takes_more_channels_than_its_plugin_does_in_hwc8(channels, launches):
    case = Case("groupnorm", [(1, channels, 2, 1), (channels,), (channels,)], {"groups": 8})
    inputs = list(map(LAYOUTS["channels_last"], case.inputs(torch.float16)))
    case.assert_right(launches(case, inputs), inputs)


@pytest.mark.parametrize(
    ("name", "arguments", "message"), REFUSALS, ids=lambda x: x if isinstance(x, str) else ""
)
def test_real_and_fake_kernels_refuse_alike(name, arguments, message):
    from torch._subclasses import FakeTensorMode

    with pytest.raises(InputError, match=message) as real:
        getattr(ops, name)(*arguments)
    with FakeTensorMode(allow_non_fake_inputs=False) as mode, pytest.raises(InputError) as fake:
        getattr(ops, name)(*(mode.from_tensor(x) if torch.is_tensor(x) else x for x in arguments))
    assert str(fake.value) == str(real.value)


@cases
def test_cpu_tensors_are_refused(case):
    with pytest.raises(InputError, match="runs on an NVIDIA GPU, and its tensors are on cpu"):
        case(*case.inputs())


def test_tensors_on_two_devices_are_refused():
    with pytest.raises(InputError, match="x on cpu, gamma on meta"):
        ops.transpose_layernorm(X, C.to("meta"), C)


@cases
def test_a_forward_works_and_a_gradient_is_refused(case, calls):
    inputs = case.inputs()
    inputs[0].requires_grad_()
    outputs = case(*inputs)
    with pytest.raises(InputError, match=f"trt_fuse.{case.name} is for inference"):
        outputs[-1].sum().backward()


def test_a_forward_mode_gradient_is_refused(calls):
    from torch.autograd import forward_ad

    x = torch.ones(2, 4)
    with forward_ad.dual_level(), pytest.raises(InputError, match="is for inference"):
        ops.geglu(forward_ad.make_dual(x, x))
    with pytest.raises(InputError, match="is for inference"):
        torch.func.jvp(ops.geglu, (x,), (x,))


def test_a_compiled_forward_works_and_its_gradient_is_refused(calls):
    x = torch.randn(2, 4, requires_grad=True)
    y = torch.compile(lambda x: ops.geglu(x * 2), fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(y, ops.geglu(x * 2))
    with pytest.raises(InputError, match="is for inference"):
        y.sum().backward()


@cases
def test_opcheck(case, calls):
    inputs = tuple(map(LAYOUTS["channels_last"], case.inputs(torch.float16)))
    results = torch.library.opcheck(case.op, inputs, case.options)
    assert set(results.values()) == {"SUCCESS"}


def test_one_compiled_graph_serves_every_batch(calls):
    model = AllCases()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, stance in [(3, "default"), (6, "fail_on_recompile")]:
        inputs = model.inputs(batch=batch)
        with torch.compiler.set_stance(stance):
            model.assert_right(compiled(*inputs), inputs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((PAIR_SUMS,), "exists already"),
        (("(x) => (y) { y = Relu(x) }",), "needs a name"),
        (("y = Relu(x)", "relu"), "not a function"),
        ((torch.relu, "relu"), "a Kernel or ONNX text"),
    ],
)
def test_make_operator_refuses(arguments, message):
    with pytest.raises(InputError, match=message):
        make_operator(*arguments)


def test_a_pointwise_output_must_have_the_whole_shape():
    op = make_operator("(x, name) => (y, z) { y = Add(x, name) z = Relu(name) }", "uneven")
    x = torch.ones(2, 3, device="meta")
    assert [y.shape for y in op(x[0], x)] == [(2, 3)] * 2
    with pytest.raises(InputError, match="each output to have the shape"):
        op(x, x[0])

"""All of the sites check but the GPU runs on plugins written in NumPy; the last tests add that."""

import numpy as np
import pytest

import trt_fuse
from support.builder_models import layer_norm, loss, numpy_type, parse, saved
from trt_fuse import CheckError, TrtFuseError
from trt_fuse.builder.checks import checker
from trt_fuse.builder.checks.sites import PluginRunner
from trt_fuse.builder.common import backends
from trt_fuse.models import language_model, unet
from trt_fuse.plugins import host
from trt_fuse.plugins.harness import numpy_run
from trt_fuse.plugins.host import Format
from trt_fuse.plugins.ops import evaluate

DTYPES = ["float", "float16", "bfloat16"]


SINGLE_OPS = "all,softmax,transpose,matmul,bmm"


def head_after_single_ops(dtype):
    """One site for each opt-in fusion, and one for linear_cross_entropy."""
    rng, stored = np.random.default_rng(0), numpy_type(dtype)
    return parse(
        f"""({dtype}[2,9,24] x, int64[2,9] labels) => (float[2,9] loss) {{
            hidden = MatMul(x, square)
            columns = Transpose<perm=[1,0,2]>(hidden)
            weights = Softmax<axis=0>(columns)
            rows = Transpose<perm=[1,0,2]>(weights)
            active = Relu(rows)
            mixed = MatMul(active, stack)
            tied = Transpose(table)
            product = MatMul(mixed, tied)
            logits = Add(product, bias)
            wide = Cast<to=1>(logits)
            scores = Transpose<perm=[0,2,1]>(wide)
            loss = SoftmaxCrossEntropyLoss<reduction="none", ignore_index=-100>(scores, labels)
        }}""",
        square=rng.normal(0, 0.2, (24, 24)).astype(stored),
        stack=rng.normal(0, 1, (2, 24, 16)).astype(stored),
        table=rng.normal(0, 1, (37, 16)).astype(stored),
        bias=rng.normal(0, 1, 37).astype(stored),
    )


def numpy_plugin(op, attributes, inputs):
    return [output.astype(inputs[0].dtype) for output in evaluate(op, attributes, inputs)]


@pytest.fixture
def plugins(monkeypatch):
    """Installs the NumPy plugins, and returns the calls that they get."""

    def install(spoil=lambda outputs, input_format: outputs, formats=tuple(Format)):
        calls = []

        def run_plugin(op, attributes, inputs, input_format):
            calls.append((op, attributes, inputs, input_format))
            return spoil(numpy_plugin(op, attributes, inputs), input_format)

        runner = PluginRunner(lambda op, attributes, inputs: formats, run_plugin)
        monkeypatch.setattr(checker, "gpu_plugin_runner", lambda: runner)
        return calls

    return install


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_site_runs_in_each_format_at_each_shape(tmp_path, plugins, dtype):
    calls = plugins()
    model = saved(layer_norm(dtype, batch="n"), tmp_path)
    sites = trt_fuse.check(model, opt_shapes="x:2x12x3x5", max_shapes="x:3x12x3x5").checks[1]
    assert sites.status == "passed"
    assert sites.detail.startswith("1 site in HWC8 and LINEAR at opt shapes, max shapes")
    assert [(len(inputs[0]), f) for _, _, inputs, f in calls] == [
        (batch, f) for batch in (2, 3) for f in Format
    ]
    op, attributes, inputs, _ = calls[0]
    assert op == "TransposeLayerNorm"
    assert attributes == {"epsilon": pytest.approx(1e-5), "output_transposed": 1}
    assert {array.dtype.name for array in inputs} == {"float32" if dtype == "float" else dtype}


def test_a_plugin_gets_the_activations_that_reach_its_site(tmp_path, plugins):
    calls = plugins()
    model = parse(
        """(float[1,4,2,2] x) => (float[1,2,2,4] y) {
            squared = Mul(x, x)
            rows = Transpose<perm=[0,2,3,1]>(squared)
            y = LayerNormalization(rows, gamma, gamma)
        }""",
        gamma=np.float32([1, 2, 3, 4]),
    )
    x = np.arange(16, dtype=np.float32).reshape(1, 4, 2, 2)
    np.savez(tmp_path / "x.npz", x=x)
    result = trt_fuse.check(saved(model, tmp_path), inputs=tmp_path / "x.npz")
    assert result.checks[1].status == "passed"
    np.testing.assert_equal(calls[0][2], [x * x, [1, 2, 3, 4], [1, 2, 3, 4]])


def test_every_site_of_the_sample_unet_is_run(tmp_path, plugins):
    calls = plugins(formats=[Format.LINEAR])
    sites = trt_fuse.check(saved(unet(), tmp_path)).checks[1]
    assert (sites.status, len(calls)) == ("passed", 37)


def weighted_loss(dtype):
    return parse(
        f"""({dtype}[4,7,3] logits, int64[4,3] labels) => ({dtype}[4,3] loss, {dtype}[4,7,3] p) {{
            loss, p = SoftmaxCrossEntropyLoss<reduction="none">(logits, labels, weights)
        }}""",
        weights=np.arange(1, 8).astype(numpy_type(dtype)),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("make", [layer_norm, loss, weighted_loss])
def test_the_real_plugins_take_what_the_check_hands_them(tmp_path, monkeypatch, make, dtype):
    """All of `run_plugin` but the launch: its outputs are zeros, so only their values are off."""
    formats = []

    def run_plugin(op, attributes, inputs, input_format):
        formats.append(input_format.name)
        layer = host.Layer(op, attributes, numpy_run.specs_of(inputs, input_format))
        return [np.zeros(spec.shape, spec.dtype) for spec in layer.outputs]

    runner = PluginRunner(numpy_run.accepted_formats, run_plugin)
    monkeypatch.setattr(checker, "gpu_plugin_runner", lambda: runner)
    model = saved(make(dtype), tmp_path)
    assert trt_fuse.check(model, atol=1e6).checks[1].status == "passed"
    assert formats == ["LINEAR", "HWC8"][: 1 + (make is layer_norm and dtype != "float")]
    with pytest.raises(CheckError, match=r"^The sites check failed: .* is off by"):
        trt_fuse.check(model)


def last_value_wrong_in_hwc8(outputs, input_format):
    outputs[0].flat[-1] += 0.25 * (input_format == Format.HWC8)
    return outputs


def launch_fails(outputs, input_format):
    raise TrtFuseError("enqueue failed.")


SPOILED = {
    r"in HWC8 \(.*\) is off by up to 0.2": last_value_wrong_in_hwc8,
    r"in LINEAR \(.*\) is off by": lambda outputs, _: [outputs[0], -outputs[1]],
    "is nan where": lambda outputs, _: [np.full_like(outputs[0], np.nan), outputs[1]],
    r"has shape \[3,5,12\]": lambda outputs, _: [output[0] for output in outputs],
    "gives float64, float64, not": lambda outputs, _: [o.astype(float) for o in outputs],
    r"gives \w+, not \w+, \w+": lambda outputs, _: outputs[:1],
    "enqueue failed": launch_fails,
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("fault", "spoil"), SPOILED.items(), ids=SPOILED)
def test_a_wrong_plugin_fails_and_its_site_is_named(tmp_path, plugins, dtype, fault, spoil):
    plugins(spoil)
    with pytest.raises(CheckError, match=f"^The sites check failed: site '.+' at opt .*{fault}"):
        trt_fuse.check(saved(layer_norm(dtype), tmp_path))


def test_a_plugin_that_accepts_no_format_fails(tmp_path, plugins):
    plugins(formats=[])
    with pytest.raises(CheckError, match="accepts its inputs in no format"):
        trt_fuse.check(saved(layer_norm(), tmp_path))


def test_a_site_inside_a_branch_is_not_passed_unseen(tmp_path, plugins):
    calls = plugins()
    model = parse(
        """(float[1,4,2,2] x, bool flag) => (float[1,2,2,4] y) {
            y = If(flag) <
                then_branch = a () => (float[1,2,2,4] normed) {
                    rows = Transpose<perm=[0,2,3,1]>(x)
                    normed = LayerNormalization(rows, gamma)
                },
                else_branch = b () => (float[1,2,2,4] t) { t = Transpose<perm=[0,2,3,1]>(x) }
            >
        }""",
        gamma=np.float32([1, 2, 3, 4]),
    )
    sites = trt_fuse.check(saved(model, tmp_path)).checks[1]
    assert (sites.status, calls) == ("not run", [])
    assert sites.detail == "1 site inside If or Loop can't be observed"


def test_it_says_why_it_did_not_run(tmp_path, monkeypatch):
    monkeypatch.setattr(checker, "find_gpu", lambda: "no GPU was found")
    model = saved(layer_norm(), tmp_path)
    for fusions, reason in (("all", "no GPU was found"), ("none", "nothing is fused")):
        sites = trt_fuse.check(model, fusions=fusions).checks[1]
        assert (sites.status, sites.detail) == ("not run", reason)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_products_and_single_ops_agree_with_their_references(tmp_path, monkeypatch, dtype):
    def run_plugin(op, attributes, inputs, input_format):
        stored = np.float32 if op == "LinearCrossEntropy" else inputs[0].dtype
        return [output.astype(stored) for output in evaluate(op, attributes, inputs)]

    runner = PluginRunner(lambda op, attributes, inputs: [Format.LINEAR], run_plugin)
    monkeypatch.setattr(checker, "gpu_plugin_runner", lambda: runner)
    result = trt_fuse.check(saved(head_after_single_ops(dtype), tmp_path), fusions=SINGLE_OPS)
    assert [check.status for check in result.checks[:2]] == ["passed", "passed"]
    assert len({site.fusion for site in result.report.fused}) == 5


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_real_products_and_single_ops_pass(tmp_path, dtype):
    model = saved(head_after_single_ops(dtype), tmp_path)
    sites = trt_fuse.check(model, fusions=SINGLE_OPS).checks[1]
    assert (sites.status, sites.detail.partition(" in ")[0]) == ("passed", "6 sites")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("make", [layer_norm, loss, weighted_loss])
def test_the_real_plugins_pass_with_no_tensorrt(tmp_path, monkeypatch, make, dtype):
    monkeypatch.setattr(backends.Backend, "is_installed", lambda backend: False)
    sites = trt_fuse.check(saved(make(dtype), tmp_path)).checks[1]
    assert sites.status == "passed"
    assert ("HWC8" in sites.detail) == (make is layer_norm and dtype != "float")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("make", "usual", "largest", "scope"),
    [
        (unet, "sample:2x4x16x16", "sample:3x4x24x16", "37 sites"),
        (language_model, "input_ids:2x16", "input_ids:3x37", "6 sites"),
    ],
)
def test_the_real_plugins_pass_in_the_sample_models(tmp_path, make, usual, largest, scope):
    model = saved(make(dynamic=True), tmp_path)
    sites = trt_fuse.check(model, opt_shapes=usual, max_shapes=largest).checks[1]
    assert sites.status == "passed"
    assert sites.detail.startswith(f"{scope} in LINEAR at opt shapes, max shapes")

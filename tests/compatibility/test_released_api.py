"""A program written against commit 4971ec9 keeps working. Anything may be added, nothing taken."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import trt_fuse
from support import public_api
from support.builder_models import parse, saved
from support.public_api import run_command
from trt_fuse import graph_passes
from trt_fuse.models import language_model, unet
from trt_fuse.plugins.host import Format, Layer, TensorSpec

RELEASE = Path(__file__).parent / "4971ec9"
MODEL, KERNELS = RELEASE / "small.onnx", RELEASE / "kernels.py"
SHAPES = {"min_shapes": "x:1x8", "opt_shapes": {"x": (2, 8)}, "max_shapes": "x:4x8"}
SHAPE_FLAGS = ("--min-shapes", "x:1x8", "--opt-shapes", "x:2x8", "--max-shapes", "x:4x8")


def frozen(name):
    return json.loads((RELEASE / name).read_text())


def breaks(released, today):
    """Lists the names that are gone, or that would take a released call differently."""

    def takes_the_same_calls(old, new):
        return (
            new["positional"][: len(old["positional"])] == old["positional"]
            and set(new["keywords"]) >= set(old["keywords"])
            and set(new["required"]) <= set(old["required"])
            and new["defaults"].items() >= old["defaults"].items()
        )

    return [
        name
        for name, old in released.items()
        if name not in today or (old and not takes_the_same_calls(old, today[name]))
    ]


def test_every_name_takes_the_arguments_that_it_took():
    assert breaks(frozen("names.json"), public_api.names(public_api.MODULES)) == []


def test_so_does_every_pytorch_name_and_operator():
    pytest.importorskip("torch")
    today = public_api.names(public_api.TORCH_MODULES) | public_api.torch_operators()
    assert breaks(frozen("torch_names.json"), today) == []


@pytest.mark.parametrize(
    ("expand", "is_break"),
    [
        (lambda model, output, *, more=1: None, False),
        (lambda model, output, *, more: None, True),
        (lambda output, model: None, True),
        (lambda model, *, output: None, True),
        (lambda model, target: None, True),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(monkeypatch, expand, is_break):
    monkeypatch.setitem(vars(trt_fuse), "expand", expand)
    found = breaks(frozen("names.json"), public_api.names(public_api.MODULES))
    assert found == ["trt_fuse.expand"] * is_break


def test_every_command_flag_result_field_and_installed_file_is_there():
    today = public_api.commands() | public_api.returned_fields() | public_api.installed_files()
    released = frozen("lists.json")
    missing = {name: set(items).difference(today.get(name, ())) for name, items in released.items()}
    assert {name: items for name, items in missing.items() if items} == {}


@pytest.fixture
def inputs(tmp_path):
    x, skip = np.random.default_rng(0).standard_normal((2, 2, 8), np.float32)
    np.savez(tmp_path / "inputs.npz", x=x, skip=skip)
    return tmp_path / "inputs.npz"


@pytest.fixture
def shared(inputs):
    """The keywords that `fuse`, `check`, `build` and `build_all` all take."""
    options = {"fusions": ["add_layernorm"], "precision": "fp16", "outputs": ["y"], "cache": True}
    return options | SHAPES | {"inputs": inputs, "kernels": [KERNELS]}


def assert_fused_and_converted(result):
    (site,) = result.report.fused
    assert (site.fusion, site.replaces) == ("add_layernorm", ("sum_node", "y_node"))
    assert (result.report.skipped, result.warnings) == ((), ())
    conversion = result.conversion
    assert (conversion.precision, conversion.converted, conversion.kept) == ("fp16", 3, 0)
    assert conversion.out_of_range == ()


def test_fuse_expand_and_check(tmp_path, shared):
    fused, plain, report = (tmp_path / name for name in ("fused.onnx", "plain.onnx", "sites.json"))
    result = trt_fuse.fuse(MODEL, fused, report=report, **shared)
    assert_fused_and_converted(result)
    assert json.loads(report.read_text()) == result.report.to_dict()
    assert trt_fuse.expand(fused, plain) is None
    domains = [{node.domain for node in onnx.load(path).graph.node} for path in (fused, plain)]
    assert domains == [{"", graph_passes.DOMAIN}, {""}]

    phases = []
    result = trt_fuse.check(
        MODEL, rtol=0.1, atol=0.1, progress=lambda phase, share: phases.append(phase), **shared
    )
    assert_fused_and_converted(result)
    assert [check.name for check in result.checks] == ["graph", "sites", "engine"]
    assert (result.checks[0].status, bool(result.checks[0].detail)) == ("passed", True)
    assert phases


def test_errors_have_their_classes(tmp_path, shared):
    with pytest.raises(trt_fuse.InputError) as missing:
        trt_fuse.Engine(tmp_path / "missing.engine", device=0, cuda_graphs=False)
    with pytest.raises(trt_fuse.CheckError) as failed:
        trt_fuse.check(MODEL, rtol=0, atol=0, **shared)
    assert all(isinstance(error.value, trt_fuse.TrtFuseError) for error in (missing, failed))
    assert [check.status for check in failed.value.checks] == ["failed", "not run", "not run"]


@pytest.mark.rtx
def test_build_and_build_all(tmp_path, shared):
    options = shared | {"backend": "rtx", "max_builds": 2, "check": True, "rtol": 0.1, "atol": 0.1}
    options |= {"timing_cache": tmp_path / "timings", "triton_repo": None}
    built = trt_fuse.build(MODEL, tmp_path / "a.engine", progress=lambda *_: None, **options)
    assert_fused_and_converted(built)
    assert (built.engine, built.backend, built.cache) == (tmp_path / "a.engine", "rtx", "miss")
    assert (built.plugin_layers, built.candidates, built.checks[0].status) == ((), (), "passed")

    record, released = (
        json.loads((tmp_path / "a.engine.json").read_text()),
        frozen("small.plan.json"),
    )
    assert record.keys() >= released.keys()
    for key in ("backend", "profile", "bindings", "outputs"):
        assert record[key] == released[key]
    for key in ("versions", "fusions", "precision", "checks"):
        assert record[key].keys() >= released[key].keys()

    (again,) = trt_fuse.build_all([MODEL], [tmp_path / "b.engine"], jobs=1, ray=None, **options)
    assert (again.cache, again.engine.read_bytes()) == ("hit", built.engine.read_bytes())


PIPELINE = {
    "text_encoder": """(int32[b,s] input_ids) => (float[b,s] last_hidden_state) {
        last_hidden_state = Cast<to=1>(input_ids) }""",
    "unet": """(float[b,4,h,w] sample, int64[1] timestep, float[b,s,8] encoder_hidden_states)
        => (float[b,4,h,w] out_sample) { out_sample = Relu(sample) }""",
    "vae_decoder": """(float[b,4,h,w] latent_sample) => (float[b,4,h,w] sample) {
        sample = Tanh(latent_sample) }""",
}


@pytest.mark.rtx
def test_build_pipeline(tmp_path):
    for part, graph in PIPELINE.items():
        (tmp_path / "sd" / part).mkdir(parents=True)
        saved(parse(graph), tmp_path / "sd" / part)
    sizes = {"batch": (1, 2, 3), "height": (256, 512, 768), "width": 512}
    engines = tmp_path / "engines"
    results = trt_fuse.build_pipeline(tmp_path / "sd", engines, backend="rtx", **sizes)
    assert {part: result.engine for part, result in results.items()} == {
        part: engines / f"{part}.engine" for part in PIPELINE
    }
    manifest, released = (
        json.loads((engines / "pipeline.json").read_text()),
        frozen("pipeline.json"),
    )
    assert manifest.keys() >= released.keys()
    assert [manifest[size] for size in sizes] == [released[size] for size in sizes]
    with pytest.raises(trt_fuse.InputError, match=r"has no pipeline\.json"):
        trt_fuse.use_engines(pipeline=object(), folder=tmp_path)


def test_the_commands(tmp_path, inputs):
    fused, report = tmp_path / "fused.onnx", tmp_path / "sites.json"
    flags = [*SHAPE_FLAGS, "--fusions", "add_layernorm,geglu", "--precision", "fp16"]
    flags += ["--outputs", "y,h", "--inputs", inputs, "--no-cache", "--kernels", KERNELS]
    for expected, *words in [
        (0, "fuse", MODEL, "-o", fused, "--report", report, *flags),
        (0, "expand", fused, "--output", tmp_path / "plain.onnx"),
        (0, "check", MODEL, "--rtol", "0.1", "--atol", "0.1", *flags),
        (1, "check", MODEL, "--rtol", "0", "--atol", "0", *flags),
        (2, "build", tmp_path / "missing.onnx", "-j", "1", "--no-check", *flags),
    ]:
        status, printed = run_command(*words)
        assert status == expected, printed
    assert run_command("plugin-path") == (0, f"{trt_fuse.plugin_path()}\n")


def test_doctor():
    findings = trt_fuse.doctor()
    assert findings["plugin library"] == str(trt_fuse.plugin_path())
    assert {"trt-fuse", "GPU", "build", "graph check", "sites check"} <= findings.keys()


def test_the_sample_models(tmp_path):
    command = [sys.executable, "-m", "trt_fuse.models", "language-model", "--dynamic", "--seed=1"]
    subprocess.run([*command, "-o", tmp_path / "model.onnx"], check=True)
    assert onnx.load(tmp_path / "model.onnx") == language_model(dynamic=True, seed=1)
    assert unet().graph.input[0].name == "sample"


def test_the_plugin_host():
    large, small = ([TensorSpec((rows, 8), np.dtype("float16"), Format.LINEAR)] for rows in (4, 1))
    layer = Layer("GeGLU", {}, large, smallest_inputs=small, library=trt_fuse.plugin_path())
    layer.set_shapes(small)
    assert (layer.inputs, layer.workspace_bytes, bool(layer.timing_cache_id)) == (small, 0, True)
    assert [(spec.stored_shape, spec.nbytes) for spec in layer.outputs] == [((1, 4), 8)]


def test_the_graph_passes():
    from trt_fuse.graph_passes.io.model_io import load_model

    repaired, warnings = graph_passes.repair(load_model(MODEL))
    fused, report = graph_passes.fuse(repaired, graph_passes.FUSIONS)
    assert (warnings, [site.fusion for site in report.fused]) == ([], ["add_layernorm"])
    assert {node.domain for node in graph_passes.expand(fused).proto.graph.node} == {""}

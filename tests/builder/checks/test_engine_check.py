"""The engine check around the GPU: what it compares, what it refuses and what it leaves behind."""

import json
import shutil

import pytest

import trt_fuse
from support.builder_models import contents, layer_norm, loss, saved
from trt_fuse import CheckError, InputError
from trt_fuse.builder.checks import engine as engine_check
from trt_fuse.builder.checks.reference import Evaluator
from trt_fuse.builder.common import backends
from trt_fuse.builder.common.child import ChildFailed
from trt_fuse.graph_passes.io.model_io import load_model
from trt_fuse.plugins.gpu import Gpu

pytestmark = pytest.mark.rtx

PROFILE = {"min_shapes": "x:1x12x3x5", "opt_shapes": "x:2x12x3x5", "max_shapes": "x:4x12x3x5"}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    model = saved(layer_norm(batch="n"), folder)
    trt_fuse.build(model, backend="rtx", fusions="softmax_cross_entropy", check=False, **PROFILE)
    return folder


@pytest.fixture
def files(built, tmp_path):
    shutil.copytree(built, tmp_path, dirs_exist_ok=True)
    return [tmp_path / name for name in ("model.onnx", "model.engine", "model.engine.json")]


@pytest.fixture
def engine_gives(monkeypatch, files):
    """Runs the original model where the plan would run, and returns the batch sizes it gets."""

    def install(spoil):
        evaluate, batches = Evaluator(load_model(files[0])), []

        def run(job):
            batches.extend(len(feed["x"]) for feed in job.feeds)
            return [{0: spoil(evaluate(feed)["y"])} for feed in job.feeds]

        monkeypatch.setattr(backends.Backend, "why_no_run", lambda backend: None)
        monkeypatch.setattr(engine_check, "run_in_child", run)
        return batches

    return install


def test_the_record_supplies_the_shapes_and_the_fusions(files, engine_gives):
    batches = engine_gives(lambda y: {"y": y * 1.001})
    result = trt_fuse.check(*files[:2])
    assert result.checks[2].status == "passed"
    assert batches == [2, 1, 4]
    assert not result.report.fused


def test_a_wrong_result_in_a_later_profile_fails_and_names_it(files, engine_gives, monkeypatch):
    engine_gives(lambda y: {"y": y})
    run = engine_check.run_in_child
    monkeypatch.setattr(
        engine_check, "run_in_child", lambda job: [r | {1: {"y": r[0]["y"] + 1}} for r in run(job)]
    )
    with pytest.raises(CheckError, match="run in profile 1, is off by"):
        trt_fuse.check(*files[:2])


def crash(y):
    raise ChildFailed("its process died", "")


SPOILED = {
    "output 'y' at max shapes is off by": lambda y: {"y": y + (len(y) == 4)},
    "the engine has no output 'y'": lambda y: {"z": y},
    "can't run the engine: its process died": crash,
}


@pytest.mark.parametrize(("fault", "spoil"), SPOILED.items(), ids=SPOILED)
def test_a_wrong_engine_fails(files, engine_gives, fault, spoil):
    engine_gives(spoil)
    with pytest.raises(CheckError, match=f"^The engine check failed: .*{fault}"):
        trt_fuse.check(*files[:2])


def test_a_wrong_engine_replaces_no_file(files, engine_gives, tmp_path):
    engine_gives(lambda y: {"y": -y})
    before = contents(tmp_path)
    with pytest.raises(CheckError, match="engine check failed"):
        trt_fuse.build(files[0], backend="rtx", opt_shapes="x:3x12x3x5")
    assert contents(tmp_path) == before


def test_it_is_not_run_for_rtx_on_hopper(files, monkeypatch):
    monkeypatch.setattr(backends, "find_gpu", lambda: Gpu("NVIDIA H100", (9, 0)))
    graph, _, engine = trt_fuse.check(*files[:2]).checks
    assert (graph.status, engine.status) == ("passed", "not run")
    assert engine.detail == "TensorRT-RTX won't load a plan on NVIDIA H100"


def test_an_engine_without_its_record_needs_shapes(files, engine_gives):
    batches = engine_gives(lambda y: {"y": y})
    files[2].unlink()
    with pytest.raises(InputError, match="--opt-shapes"):
        trt_fuse.check(*files[:2])
    assert trt_fuse.check(*files[:2], opt_shapes="x:3x12x3x5").checks[2].status == "passed"
    assert batches == [3]


def test_shapes_outside_the_engines_profile_are_bad_input(files):
    with pytest.raises(InputError, match="outside the profile of"):
        trt_fuse.check(*files[:2], opt_shapes="x:5x12x3x5")


@pytest.mark.parametrize("other", [loss(), layer_norm(batch="n", channels=8)], ids=["name", "size"])
def test_another_models_engine_is_bad_input(files, tmp_path, other):
    with pytest.raises(InputError, match="was built for other inputs"):
        trt_fuse.check(saved(other, tmp_path, "other.onnx"), files[1])


def changed(**fields):
    return lambda content: json.dumps(json.loads(content) | fields).encode()


@pytest.mark.parametrize(
    ("file", "edit", "cause"),
    [
        (1, lambda plan: b"", "is not a TensorRT engine"),
        (1, lambda plan: plan[:-1], "is damaged, or is not the engine"),
        (2, lambda record: record[:50], "not a readable record"),
        (2, lambda record: b"[]", "not a readable record"),
        (2, changed(backend="other"), "not a readable record"),
        (2, changed(profile={"min": {}, "opt": {"x": [1]}, "max": {}}), "not a readable record"),
        (2, changed(format_version=2), "format version 2.*Upgrade trt-fuse"),
    ],
)
def test_a_damaged_engine_or_record_is_bad_input(files, file, edit, cause):
    files[file].write_bytes(edit(files[file].read_bytes()))
    with pytest.raises(InputError, match=cause):
        trt_fuse.check(*files[:2])


def test_a_record_may_gain_fields_without_a_new_version(files, engine_gives):
    engine_gives(lambda y: {"y": y})
    files[2].write_bytes(changed(cache="hit")(files[2].read_bytes()))
    assert trt_fuse.check(*files[:2]).checks[2].status == "passed"

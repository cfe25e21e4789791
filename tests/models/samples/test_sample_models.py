import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from trt_fuse.models import language_model, unet

each_model = pytest.mark.parametrize("build", [unet, language_model])
static_and_dynamic = pytest.mark.parametrize("dynamic", [False, True])


def session(model):
    return onnxruntime.InferenceSession(model.SerializeToString())


def unet_inputs(batch=2, height=16, width=16):
    random = np.random.default_rng(0)
    return {
        "sample": random.standard_normal((batch, 4, height, width), np.float32),
        "timestep": random.integers(0, 1000, batch).astype(np.float32),
        "encoder_hidden_states": random.standard_normal((batch, 77, 48), np.float32),
    }


def text_inputs(batch=2, length=16):
    input_ids, labels = np.random.default_rng(0).integers(0, 1001, (2, batch, length))
    return {"input_ids": input_ids, "labels": labels}


def write_model(*arguments):
    command = [sys.executable, "-m", "trt_fuse.models", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@each_model
@static_and_dynamic
def test_is_valid_onnx(build, dynamic):
    model = build(dynamic=dynamic)
    onnx.checker.check_model(model, full_check=True)
    assert model.ir_version == 8
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 17)]


@each_model
def test_the_seed_alone_decides_the_weights(build):
    assert build(seed=3) == build(seed=3)
    assert build(seed=3).graph.initializer[0] != build(seed=4).graph.initializer[0]


@pytest.mark.parametrize(("build", "feed"), [(unet, unet_inputs), (language_model, text_inputs)])
def test_static_and_dynamic_are_the_same_function(build, feed):
    static, dynamic = (session(build(dynamic=d)).run(None, feed()) for d in (False, True))
    for expected, actual in zip(static, dynamic, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(("batch", "height", "width"), [(1, 1, 1), (3, 7, 10), (1, 32, 24)])
def test_dynamic_unet_takes_any_size_and_stays_near_unit_scale(batch, height, width):
    (noise,) = session(unet(dynamic=True)).run(None, unet_inputs(batch, height, width))
    assert noise.shape == (batch, 4, height, width)
    assert 0.01 < noise.std() < 2


@pytest.mark.parametrize("name", ["sample", "timestep", "encoder_hidden_states"])
def test_each_unet_input_reaches_its_own_image_only(name):
    runtime, feed = session(unet()), unet_inputs()
    (before,) = runtime.run(None, feed)
    feed[name][1] += 1
    (after,) = runtime.run(None, feed)
    np.testing.assert_allclose(after[0], before[0], atol=1e-5)
    assert np.abs(after[1] - before[1]).max() > 0.01


def test_language_model_is_causal():
    runtime, feed = session(language_model()), text_inputs()
    (before,) = runtime.run(["logits"], feed)
    feed["input_ids"][:, 9] = (feed["input_ids"][:, 9] + 1) % 1001
    (after,) = runtime.run(["logits"], feed)
    change = np.abs(after - before).max(axis=(0, 2))
    assert change[:9].max() < 1e-5
    assert change[9:].min() > 1e-3


@pytest.mark.parametrize(("batch", "length"), [(3, 5), (1, 1024)])
def test_loss_is_the_mean_over_next_labels_that_are_not_ignored(batch, length):
    feed = text_inputs(batch, length)
    feed["labels"][0, 2] = -100
    loss, logits = session(language_model(dynamic=True)).run(["loss", "logits"], feed)
    targets = feed["labels"][:, 1:]
    rows = logits[:, :-1][targets != -100].astype(float)
    chosen = rows[np.arange(len(rows)), targets[targets != -100]]
    assert loss == pytest.approx(np.mean(np.log(np.exp(rows).sum(1)) - chosen), rel=1e-5)


@pytest.mark.parametrize(
    ("arguments", "build"),
    [
        (["unet"], unet),
        (["language-model", "--dynamic", "--seed=5"], lambda: language_model(dynamic=True, seed=5)),
    ],
)
def test_command_writes_the_model(tmp_path, arguments, build):
    assert write_model(*arguments, "-o", tmp_path / "m.onnx").returncode == 0
    assert onnx.load(tmp_path / "m.onnx") == build()


def test_command_explains_a_path_that_it_cannot_write(tmp_path):
    done = write_model("unet", "-o", tmp_path / "absent" / "m.onnx")
    assert done.returncode == 2
    assert "there is no folder" in done.stderr
    assert "Traceback" not in done.stderr

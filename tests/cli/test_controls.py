"""TensorRT's builder controls, from the command line to the cache and ENGINE.json."""

from pathlib import Path

import pytest

from support.builder_models import layer_norm, saved
from trt_fuse.builder.artifacts.record import read_record

pytestmark = pytest.mark.rtx


def test_they_are_recorded_and_other_spellings_of_them_hit_the_cache(cli, tmp_path):
    build = ("build", saved(layer_norm(), tmp_path), "--backend=rtx", "--optimization-level=1")
    first = cli(*build, "--workspace=1GiB", "--compute-capability=8.9")
    again = cli(*build, "--workspace=1024MiB", "--compute-capability=sm_89")
    assert (first.status, again.status) == (0, 0), first.err
    record = read_record(Path("model.engine"))
    options = record.build_options
    assert (options.workspace, options.optimization_level) == (2**30, 1)
    assert (options.compute_capability, record.cache) == ((89,), "hit")


@pytest.mark.parametrize(
    "command",
    ["build a.onnx", "build a.onnx b.onnx", "pipeline missing -o out", "bench engine a.onnx"],
)
def test_one_that_the_backend_lacks_is_refused_before_any_model_is_read(cli, tmp_path, command):
    done = cli(*command.split(), "--backend=rtx", "--version-compatible")
    assert (done.status, "TensorRT-RTX has none" in done.err) == (2, True), done.err
    assert not Path("out").exists()

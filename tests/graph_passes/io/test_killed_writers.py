"""Old and new files never meet, whenever a writer is killed and whoever else is writing."""

import itertools
import os
import signal
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from trt_fuse.files import staged_files
from trt_fuse.graph_passes.io.model_io import load_model, save_model

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def killed_at(step, write, fail_at=None):
    """Runs `write` in a process that is killed before its change number `step` to a folder."""
    if pid := os.fork():
        return os.WIFSIGNALED(os.waitpid(pid, 0)[1])
    steps = itertools.count()

    def fatal(call):
        def change(*arguments, **keywords):
            if (number := next(steps)) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            if number == fail_at:
                raise KeyboardInterrupt
            return call(*arguments, **keywords)

        return change

    try:
        for name in ("rename", "replace", "link", "unlink"):
            setattr(os, name, fatal(getattr(os, name)))
        write()
    finally:
        os._exit(0)


def write_all(paths, text):
    with staged_files() as stage:
        for path in paths:
            stage(path).write_text(text)


@pytest.mark.parametrize("fail_at", [None, 2, 4, 5], ids="interrupted at {}".format)
@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_kill_leaves_files_of_one_set_and_the_first_only_with_all(tmp_path, count, fail_at):
    paths = [tmp_path / name for name in "abc"[:count]]
    for step in itertools.count():
        write_all(paths, "old")
        was_killed = killed_at(step, lambda: write_all(paths, "new"), fail_at)
        left = [path.read_text() for path in paths if path.exists()]
        assert len(set(left)) <= 1
        assert len(left) == count or (count > 1 and not paths[0].exists())
        if not was_killed:
            break
    assert step >= 2


def test_onnx_runtime_never_runs_one_graph_on_the_weights_of_another(model, external, tmp_path):
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) + 1, tensor.name))
    other, out = tmp_path / "other.onnx", tmp_path / "out.onnx"
    onnx.save(model, other, save_as_external_data=True, location="other.bin")

    def result(path):
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return session.run(None, {"x": np.ones((1, 20), np.float32)})[0].tobytes()

    seen = set()
    for step in range(8):
        save_model(load_model(external), out)
        killed_at(step, lambda: save_model(load_model(other), out))
        seen.add(result(out) if out.exists() else "missing")
    assert seen == {result(external), "missing", result(other)}


def test_a_file_that_another_writer_moves_aside_is_not_called_read_only(tmp_path, monkeypatch):
    path, access = tmp_path / "model", os.access
    path.write_text("old")
    monkeypatch.setattr(os, "access", lambda *arguments: path.unlink() or access(*arguments))
    write_all([path], "new")
    assert path.read_text() == "new"


def test_a_second_writer_waits_for_the_first(tmp_path, monkeypatch, files_on_disk):
    paths, replace = [tmp_path / "model", tmp_path / "data"], os.replace
    second = threading.Thread(target=write_all, args=(paths, "second"))

    def replace_and_let_the_second_try(source, target):
        replace(source, target)
        if second.ident is None:
            second.start()
            second.join(0.3)

    monkeypatch.setattr(os, "replace", replace_and_let_the_second_try)
    write_all(paths, "first")
    second.join()
    assert files_on_disk() == dict.fromkeys(paths, b"second")

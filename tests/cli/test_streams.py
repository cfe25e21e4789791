"""Standard output that is full, closed or can't encode a name."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.builder_models import layer_norm, saved


def run(*words, stdout, stderr=subprocess.PIPE, **variables):
    command = [sys.executable, "-c", "from trt_fuse.cli import main; main()", *map(str, words)]
    return subprocess.run(command, stdout=stdout, stderr=stderr, env=os.environ | variables)


@pytest.fixture
def full_disk():
    with Path("/dev/full").open("wb") as device:
        yield device


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("word", ["--help", "plugin-path"])
def test_a_full_disk_is_reported(full_disk, word, unbuffered):
    done = run(word, stdout=full_disk, PYTHONUNBUFFERED=unbuffered)
    expected = (
        b"error: Cannot write to standard output: No space left on device. Send it elsewhere."
    )
    assert (done.returncode, done.stderr.strip()) == (1, expected)


@pytest.mark.parametrize("word", ["--help", "plugin-path"])
def test_a_closed_pipe_ends_quietly_as_sigpipe_would(word):
    reader, writer = os.pipe()
    os.close(reader)
    done = run(word, stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_bad_input_keeps_its_status_when_nothing_can_be_printed(full_disk):
    assert run("no-such-command", stdout=full_disk, stderr=full_disk).returncode == 2


@pytest.mark.parametrize(("encoding", "shown"), [("utf-8", b"caf\xe9"), ("ascii", rb"caf\udce9")])
def test_a_name_that_is_not_utf_8_is_printed(tmp_path, encoding, shown):
    model, out = saved(layer_norm(), tmp_path), tmp_path / os.fsdecode(b"caf\xe9.onnx")
    done = run("fuse", model, "-o", out, stdout=subprocess.PIPE, PYTHONIOENCODING=encoding)
    assert done.returncode == 0 and shown in done.stdout

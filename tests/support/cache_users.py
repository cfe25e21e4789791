"""Uses the cache's store from a test, in its own process or in others."""

import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from trt_fuse.builder.cache.store import open_cache

_PRELUDE = """
import os, sys, time
from trt_fuse.builder.cache.store import open_cache

def stall(*_, **__):
    print("stalled", flush=True)
    time.sleep(600)
"""


def writing(content):
    return lambda folder: (folder / "data").write_bytes(content)


def fetch(name, content=b"made"):
    """Returns whether it was a hit, and the content."""
    with open_cache().entry("test", {"name": name}, writing(content), name) as entry:
        return entry.hit, (entry.folder / "data").read_bytes()


def entry_of(name):
    """The folder of an entry, which is made if need be."""
    with open_cache().entry("test", {"name": name}, writing(b"made"), name) as entry:
        return entry.folder.parent


def python(code):
    return [sys.executable, "-c", _PRELUDE + code]


@contextmanager
def stalled(code):
    """Runs `code` in a process until it calls stall(), and kills that process afterwards."""
    with subprocess.Popen(python(code), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "stalled\n"
            yield process
        finally:
            process.kill()


def on_small_disk(folder, command):
    """Runs `command` with a 1 MB disk at `folder`, in a mount namespace of its own."""
    folder.mkdir(parents=True)
    script = 'mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"'
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(folder)]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("this user can't mount a tmpfs")
    return subprocess.check_output([*mounted, *command], text=True)

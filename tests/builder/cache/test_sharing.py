"""Several users of one store: threads, processes, and processes that are killed."""

import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.cache_users import entry_of, fetch, python, stalled
from trt_fuse.builder.cache.settings import cache_folder
from trt_fuse.builder.cache.store import open_cache
from trt_fuse.cli.cache import clear

HALF_WRITTEN = """
def make(folder):
    (folder / "data").write_bytes(b"half")
    stall()
open_cache().entry("test", {"name": "victim"}, make).__enter__()
"""
# Each stalls with everything written, just before a rename or a removal.
UNPUBLISHED = """
import pathlib
pathlib.Path.rename = stall
open_cache().entry("test", {"name": "victim"}, lambda f: (f / "data").touch()).__enter__()
"""
HALF_REMOVED = """
import shutil
from trt_fuse.builder.cache import folder
with open_cache().entry("test", {"name": "victim"}, lambda f: (f / "data").touch()) as entry:
    pass
shutil.rmtree = stall
folder.remove(entry.folder.parent)
"""


def test_threads_make_an_entry_once_and_read_it_together():
    made, together = [], threading.Barrier(8, timeout=30)

    def make(folder):
        made.append(folder)
        time.sleep(0.1)
        (folder / "data").write_text("once")

    def use(_):
        together.wait()
        with open_cache().entry("test", {}, make) as entry:
            together.wait()
            return entry.hit, (entry.folder / "data").read_text()

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(use, range(8))) == [(False, "once")] + [(True, "once")] * 7
    assert len(made) == 1


def test_processes_make_an_entry_once():
    code = """
def make(folder):
    time.sleep(0.3)
    (folder / "data").write_text(str(os.getpid()))
print(flush=True)
sys.stdin.read()
with open_cache().entry("test", {}, make) as entry:
    print(entry.hit, (entry.folder / "data").read_text())
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    users = [subprocess.Popen(python(code), **pipes) for _ in range(4)]
    for user in users:
        user.stdout.readline()
    for user in users:
        user.stdin.close()
    hits, makers = zip(*(user.stdout.read().split() for user in users), strict=True)
    assert [user.wait() for user in users] == [0] * 4
    assert sorted(hits) == ["False", "True", "True", "True"]
    assert len(set(makers)) == 1


def test_a_maker_holds_up_only_its_own_entry_and_only_while_it_lives():
    waiting = threading.Event()

    def wait_for_victim():
        with open_cache().claim("test", {"name": "victim"}, waiting.set) as claim:
            return claim.found

    with ThreadPoolExecutor(1) as pool:
        with stalled(HALF_WRITTEN):
            assert fetch("other") == (False, b"made")
            waiter = pool.submit(wait_for_victim)
            assert waiting.wait(30)
            assert not waiter.done()
        assert waiter.result(30) is None


@pytest.mark.parametrize("code", [HALF_WRITTEN, UNPUBLISHED, HALF_REMOVED], ids=range(3))
def test_kill_9_loses_nothing_stored_and_its_leftovers_are_swept(code):
    old = entry_of("old")
    with stalled(code):
        pass
    assert list(cache_folder().glob("*.tmp"))
    assert fetch("old") == (True, b"made")
    new = entry_of("new")
    assert set(cache_folder().iterdir()) == {old, new}
    assert fetch("victim", b"whole") == (False, b"whole")


def test_clear_spares_an_entry_that_is_being_made_or_read(capsys):
    def make(folder):
        clear()
        (folder / "data").write_text("whole")

    with open_cache().entry("test", {"name": "a"}, make) as entry:
        clear()
        assert (entry.folder / "data").read_text() == "whole"
    assert "Kept 1 entry" in capsys.readouterr().out
    assert fetch("a") == (True, b"whole")


def test_every_reader_gets_its_own_content_amid_eviction_and_clearing(monkeypatch):
    monkeypatch.setenv("TRT_FUSE_CACHE_SIZE", "4kB")

    def use(seed):
        hits = 0
        for name in random.Random(seed).choices("abcdef-", k=60):
            if name == "-":
                clear()
                continue
            content = name.encode() * 1000
            make = lambda folder, content=content: (folder / "data").write_bytes(content)  # noqa: E731
            with open_cache().entry("test", {"name": name}, make) as entry:
                assert ((entry.folder / "data").read_bytes(), entry.warnings) == (content, ())
                hits += entry.hit
        return hits

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(use, range(6))) > 0
    clear()
    assert not list(cache_folder().iterdir())

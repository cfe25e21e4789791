"""Real full and read-only disks: small mounts that only the test's own process can see."""

import subprocess

import pytest

from support.cache_users import fetch, on_small_disk, python, writing
from trt_fuse.builder.cache.store import open_cache

FETCH = """
def fetch(name, size):
    make = lambda folder: (folder / "data").write_bytes(bytes(size))
    with open_cache().entry("test", {"name": name}, make) as entry:
        assert (entry.folder / "data").read_bytes() == bytes(size)
        print(name, entry.hit, *entry.warnings)
fetch("old", 10_000)
"""


def test_a_full_disk_costs_only_the_new_entry(cache_home):
    code = """
fetch("large", 2_000_000)
fetch("old", 10_000)
print(len(os.listdir(open_cache().root)))
"""
    _, large, old, count = on_small_disk(cache_home, python(FETCH + code)).splitlines()
    assert large.startswith("large False The test was not cached")
    assert "No space left on device" in large
    assert (old, count) == ("old True", "1")


def test_a_disk_with_no_room_at_all_is_still_read_and_cleared(cache_home):
    code = """
from contextlib import suppress
from trt_fuse.cli.cache import clear
with suppress(OSError), open(open_cache().root / "ballast", "wb", buffering=0) as ballast:
    while True:
        ballast.write(bytes(4096))
fetch("tiny", 1)
fetch("old", 10_000)
clear()
"""
    _, tiny, old, cleared = on_small_disk(cache_home, python(FETCH + code)).splitlines()
    assert "No space left on device" in tiny
    assert old == "old True"
    assert cleared.startswith("Removed 1 entry")


def test_a_read_only_cache_serves_what_it_has(cache_home):
    code = """
import subprocess
subprocess.run(["mount", "-o", "remount,bind,ro", os.environ["XDG_CACHE_HOME"]], check=True)
fetch("old", 10_000)
fetch("new", 1)
"""
    _, old, new = on_small_disk(cache_home, python(FETCH + code)).splitlines()
    assert old == "old True"
    assert new.startswith("new False")
    assert "Read-only file system" in new


def test_a_limit_on_file_size_that_stops_only_the_manifest_leaves_no_entry():
    code = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))
fetch("new", 1)
"""
    assert "File too large" in subprocess.check_output(python(FETCH + code), text=True)
    assert len(list(open_cache().root.iterdir())) == 1
    assert fetch("old") == (True, bytes(10_000))


@pytest.mark.parametrize("obstacle", ["home", "home/trt-fuse"])
def test_a_file_where_the_folder_should_be_is_left_alone(monkeypatch, tmp_path, obstacle):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    (tmp_path / obstacle).parent.mkdir(exist_ok=True)
    (tmp_path / obstacle).write_text("mine")
    with open_cache().entry("test", {}, writing(b"made")) as entry:
        assert (entry.folder / "data").read_bytes() == b"made"
    assert "Set XDG_CACHE_HOME" in entry.warnings[0]
    assert (tmp_path / obstacle).read_text() == "mine"

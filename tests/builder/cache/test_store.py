"""One user of the store: keys, damage, the size cap and the settings."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support.cache_users import entry_of, fetch, python, writing
from trt_fuse import InputError
from trt_fuse.builder.cache import folder
from trt_fuse.builder.cache.manifest import Key
from trt_fuse.builder.cache.settings import cache_folder, size_cap
from trt_fuse.builder.cache.store import open_cache


def stored(*names):
    return [name for name in names if open_cache().has("test", {"name": name})]


def test_an_entry_is_made_once_and_then_found():
    assert not stored("a")
    assert fetch("a", b"first") == (False, b"first")
    assert fetch("a", b"second") == (True, b"first")
    assert stored("a", "b") == ["a"]


def test_values_that_python_calls_equal_are_different_keys_and_the_order_of_names_is_not():
    def hit(kind, description):
        with open_cache().entry(kind, description, writing(b"")) as entry:
            return entry.hit

    assert not any(hit("test", {"a": value, "b": 0}) for value in (1, 1.0, True, "1", [1], None))
    assert not hit("other", {"a": 1, "b": 0})
    assert hit("test", {"b": 0, "a": (1,)})


def test_descriptions_whose_digests_collide_are_told_apart(monkeypatch):
    monkeypatch.setattr(Key, "digest", "0" * 32)
    assert fetch("a", b"A") == (False, b"A")
    assert fetch("b", b"B") == (False, b"B")


def test_a_disabled_cache_neither_reads_nor_writes(cache_home):
    fetch("a", b"old")
    before = sorted(cache_home.rglob("*"))
    with open_cache(False).entry("test", {"name": "a"}, writing(b"new")) as entry:
        assert (entry.hit, (entry.folder / "data").read_bytes()) == (False, b"new")
    assert not entry.folder.exists()
    assert sorted(cache_home.rglob("*")) == before


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, FileNotFoundError])
def test_a_failure_reaches_the_caller_and_leaves_nothing(error):
    def make(folder):
        (folder / "data").write_bytes(b"half")
        raise error

    with pytest.raises(error), open_cache().entry("test", {"name": "a"}, make):
        pass
    assert not list(cache_folder().iterdir())


def with_format(version):
    def damage(entry):
        manifest = json.loads((entry / "entry.json").read_text())
        (entry / "entry.json").write_text(json.dumps(manifest | {"format_version": version}))

    return damage


def replace_with_file(entry):
    shutil.rmtree(entry)
    entry.write_text("a file")


DAMAGE = {
    "changed bytes": lambda entry: (entry / "files/data").write_bytes(b"mode"),
    "a truncated file": lambda entry: os.truncate(entry / "files/data", 2),
    "a missing file": lambda entry: (entry / "files/data").unlink(),
    "an added file": lambda entry: (entry / "files/more").touch(),
    "no files": lambda entry: shutil.rmtree(entry / "files"),
    "a truncated manifest": lambda entry: os.truncate(entry / "entry.json", 40),
    "a binary manifest": lambda entry: (entry / "entry.json").write_bytes(b"\xff\0\xfe"),
    "a list for a manifest": lambda entry: (entry / "entry.json").write_text("[]"),
    "no manifest": lambda entry: (entry / "entry.json").unlink(),
    "a future format": with_format(2),
    "a file for a folder": replace_with_file,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_made_again_and_replaced(damage):
    entry = entry_of("a")
    damage(entry)
    assert fetch("a", b"again") == (False, b"again")
    assert fetch("a") == (True, b"again")
    assert list(cache_folder().iterdir()) == [entry]


def test_the_least_recently_used_entries_make_room(monkeypatch):
    monkeypatch.setenv("TRT_FUSE_CACHE_SIZE", "35kB")
    for age, name in enumerate("abc"):
        fetch(name, bytes(10_000))
        os.utime(entry_of(name), (age, age))
    fetch("a")
    fetch("d", bytes(10_000))
    assert stored(*"abcd") == ["a", "c", "d"]
    assert folder.size_of(cache_folder()) <= 35_000


def test_an_entry_in_use_outlasts_the_cap_until_it_is_released(monkeypatch):
    monkeypatch.setenv("TRT_FUSE_CACHE_SIZE", "15kB")
    with open_cache().entry("test", {"name": "a"}, writing(bytes(10_000))) as entry:
        fetch("b", bytes(10_000))
        assert (entry.folder / "data").read_bytes() == bytes(10_000)
    fetch("c", bytes(10_000))
    assert stored(*"abc") == ["c"]


def test_an_entry_larger_than_the_cap_is_served_and_displaces_nothing(monkeypatch):
    monkeypatch.setenv("TRT_FUSE_CACHE_SIZE", "5kB")
    small = entry_of("small")
    with open_cache().entry("test", {"name": "large"}, writing(bytes(10_000))) as entry:
        assert (entry.folder / "data").read_bytes() == bytes(10_000)
    assert "capped at 5.0 kB. Raise TRT_FUSE_CACHE_SIZE" in entry.warnings[0]
    assert list(cache_folder().iterdir()) == [small]


@pytest.mark.parametrize(
    ("text", "size"),
    [("", 20 * 10**9), ("123", 123), ("500MB", 5 * 10**8), ("1.5 gib", 3 << 29), ("2T", 2e12)],
)
def test_the_cap_is_read_in_any_unit(monkeypatch, text, size):
    monkeypatch.setenv("TRT_FUSE_CACHE_SIZE", text)
    assert size_cap() == size


@pytest.mark.parametrize("text", ["lots", "-1", "nan", "1e999", "5 iB", "5 GB each"])
def test_a_cap_that_is_no_size_is_refused(monkeypatch, text):
    monkeypatch.setenv("TRT_FUSE_CACHE_SIZE", text)
    with pytest.raises(InputError, match=r"TRT_FUSE_CACHE_SIZE is .* not a size"):
        open_cache()


def test_a_cap_of_zero_turns_the_cache_off(monkeypatch, cache_home):
    monkeypatch.setenv("TRT_FUSE_CACHE_SIZE", "0")
    assert fetch("a") == (False, b"made")
    assert not cache_home.exists()


@pytest.mark.parametrize("value", [None, "", "relative", "~/tilde"])
def test_only_an_absolute_xdg_cache_home_counts(monkeypatch, tmp_path, value):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME")
    if value is not None:
        monkeypatch.setenv("XDG_CACHE_HOME", value)
    root = entry_of("a").parent
    assert root == tmp_path / ".cache/trt-fuse"
    assert list(Path().iterdir()) == [Path(".cache")]
    assert root.stat().st_mode & 0o777 == 0o700  # engines hold the model's weights


def test_the_store_imports_nothing_heavy():
    modules = subprocess.check_output(python("print(*sys.modules)"), text=True).split()
    assert not {"numpy", "onnx"} & set(modules)

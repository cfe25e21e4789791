import json
import os

import pytest
from typer.testing import CliRunner

from support.builder_models import contents
from support.cache_users import entry_of, fetch
from trt_fuse import InputError
from trt_fuse.builder.cache.settings import cache_folder
from trt_fuse.cli.cache import app


def run(command):
    return CliRunner().invoke(app, [command], catch_exceptions=False).output.splitlines()


def test_a_cache_that_was_never_used_is_empty_and_stays_absent(cache_home):
    assert run("list") == [f"0 entries, 0 B of at most 20.0 GB, in {cache_folder()}"]
    assert run("clear") == [f"Removed 0 entries, 0 B, from {cache_folder()}"]
    assert not cache_home.exists()


def test_the_list_has_a_line_for_each_entry_even_an_unreadable_one():
    fetch("two\nlines", bytes(2_500_000))
    damaged, future = entry_of("damaged"), entry_of("future")
    (damaged / "entry.json").write_text("{")
    (future / "entry.json").write_text(json.dumps({"format_version": 7}))
    os.utime(damaged, (2, 2))
    os.utime(future, (1, 1))
    sound, second, third, total = run("list")
    assert "2.5 MB" in sound
    assert sound.endswith("two?lines")
    assert second.startswith(damaged.name)
    assert second.endswith("(damaged)")
    assert "format 7" in third
    assert total.startswith("3 entries, 2.5 MB")


def test_clear_removes_only_what_is_ours(cache_home, tmp_path):
    root = entry_of("a").parent
    (entry_of("b") / "entry.json").unlink()
    theirs = [cache_home / "pip/wheel", root / "notes.txt", root / "old/x.tmp", root / "my.lock"]
    for path in (*theirs, tmp_path / "precious"):
        path.parent.mkdir(exist_ok=True)
        path.write_text("theirs")
    (entry_of("c") / "files/link").symlink_to(tmp_path)
    (root / f"test-{'0' * 32}").symlink_to(tmp_path)

    assert run("clear")[0].startswith("Removed 4 entries")
    assert {cache_home / name for name in contents(cache_home)} == set(theirs)
    assert contents(tmp_path) == {"precious": b"theirs"}


@pytest.mark.parametrize("command", ["list", "clear"])
def test_a_folder_that_cannot_be_read_is_named(cache_home, command):
    cache_home.mkdir(parents=True)
    cache_folder().touch()
    with pytest.raises(InputError, match=r"the cache in .*trt-fuse: Not a directory"):
        run(command)

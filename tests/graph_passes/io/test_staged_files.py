import errno
import os
from pathlib import Path

import pytest

from trt_fuse.errors import InputError, TrtFuseError
from trt_fuse.files import staged_files


@pytest.fixture
def paths(tmp_path):
    """Three outputs, of which the first and the last exist."""
    first, new, last = (tmp_path / name for name in ("a.engine", "b.json", "c.cache"))
    first.write_text("old a")
    last.write_text("old c")
    return first, new, last


@pytest.fixture(params=["with hard links", "without"])
def any_file_system(request, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    if request.param == "without":
        monkeypatch.setattr(os, "link", refuse)


def write_all(paths):
    with staged_files() as stage:
        for path in paths:
            stage(path).write_text("new")


@pytest.mark.usefixtures("any_file_system")
def test_all_files_appear_and_nothing_else(paths, files_on_disk):
    write_all(paths)
    assert files_on_disk() == dict.fromkeys(paths, b"new")


def test_nothing_is_replaced_until_the_block_ends(paths):
    with staged_files() as stage:
        draft = stage(paths[0])
        draft.write_text("new")
        assert paths[0].read_text() == "old a"
        assert draft.suffix == ".engine"


@pytest.mark.parametrize("error", [KeyboardInterrupt(), ValueError(), FileNotFoundError()])
def test_an_exception_in_the_block_changes_nothing(paths, files_on_disk, error):
    before = files_on_disk()
    with pytest.raises(type(error)), staged_files() as stage:
        for path in paths:
            stage(path).write_text("new")
        raise error
    assert files_on_disk() == before


@pytest.mark.usefixtures("any_file_system")
@pytest.mark.parametrize("failing", range(3))
@pytest.mark.parametrize(
    ("error", "after_renaming", "expected"),
    [
        (OSError(errno.EIO, "Input/output error"), False, TrtFuseError),
        (KeyboardInterrupt(), False, KeyboardInterrupt),
        (KeyboardInterrupt(), True, KeyboardInterrupt),
    ],
)
def test_a_failure_while_replacing_restores_every_file(
    paths, files_on_disk, monkeypatch, failing, error, after_renaming, expected
):
    before, replace, calls = files_on_disk(), Path.replace, []

    def replace_or_fail(self, target):
        calls.append(target)
        fails = len(calls) == failing + 1
        if after_renaming or not fails:
            replace(self, target)
        if fails:
            raise error

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.raises(expected):
        write_all(paths)
    assert files_on_disk() == before


def test_an_interrupt_while_tidying_up_leaves_no_backup(paths, files_on_disk, monkeypatch):
    def interrupt_once(_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "unlink", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        write_all(paths)
    assert files_on_disk() == dict.fromkeys(paths, b"new")


def test_a_replaced_file_keeps_its_mode_and_a_new_one_follows_the_umask(paths, tmp_path):
    paths[0].chmod(0o640)
    write_all(paths)
    (tmp_path / "plain").touch()
    assert paths[0].stat().st_mode & 0o777 == 0o640
    assert paths[1].stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_link_is_replaced_and_its_target_kept(paths):
    target, link, _ = paths
    link.symlink_to(target)
    write_all([link])
    assert (link.read_text(), target.read_text()) == ("new", "old a")


def test_the_longest_name_can_be_written(tmp_path, files_on_disk):
    path = tmp_path / ("a." + "x" * 253)
    write_all([path])
    assert files_on_disk() == {path: b"new"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("absent/out", "there is no folder"),
        ("a.engine/out", "there is no folder"),
        (".", "it is a folder"),
        ("pipe", "a device or a pipe"),
        ("here/a.engine", "two outputs share that path"),
        ("x" * 300, "too long"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_path_is_refused_and_changes_nothing(paths, tmp_path, files_on_disk, name, expected):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "here").symlink_to(".")
    before = files_on_disk()
    with pytest.raises(InputError, match=expected):
        write_all([*paths, tmp_path / name])
    assert files_on_disk() == before


def test_a_read_only_file_is_refused(paths, monkeypatch):
    paths[0].chmod(0o444)
    if os.geteuid() == 0:  # root may write anything
        monkeypatch.setattr(os, "access", lambda path, _: bool(path.stat().st_mode & 0o200))
    with pytest.raises(InputError, match="read-only"):
        write_all(paths)

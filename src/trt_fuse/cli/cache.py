"""`trt-fuse cache`: shows and empties the cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import typer

from trt_fuse.builder.cache import folder
from trt_fuse.builder.cache.folder import Stored
from trt_fuse.builder.cache.manifest import FORMAT_VERSION, read_manifest
from trt_fuse.builder.cache.settings import cache_folder, size_cap
from trt_fuse.builder.common.sizes import spell_size
from trt_fuse.errors import InputError, on_os_error

app = typer.Typer(
    help="Show or empty the cache of engines and compiled kernels.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command("list")
def list_entries() -> None:
    """Show each entry, the most recently used first."""
    cap = size_cap()
    with _opened("read") as root:
        entries = folder.entries(root)[::-1]
    width = max((len(entry.path.name) for entry in entries), default=0)
    for entry in entries:
        used = f"{datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}"
        size = spell_size(entry.size)
        print(f"{entry.path.name:<{width}}  {size:>8}  {used}  {_about(entry)}".rstrip())
    print(f"{_total(entries)} of at most {spell_size(cap)}, in {root}")


@app.command()
def clear() -> None:
    """Remove every entry that is not in use."""
    removed, in_use = [], []
    with _opened("clear") as root:
        folder.sweep(root)
        for entry in folder.entries(root):
            try:
                folder.remove(entry.path)
                removed.append(entry)
            except BlockingIOError:
                in_use.append(entry)
    print(f"Removed {_total(removed)}, from {root}")
    if in_use:
        print(f"Kept {_total(in_use)}, in use")


@contextmanager
def _opened(action: str) -> Iterator[Path]:
    root = cache_folder()
    if root is None:
        raise InputError("There is no home folder to keep a cache in. Set XDG_CACHE_HOME.")
    remedy = "Check its permissions, or set XDG_CACHE_HOME to another folder."
    with on_os_error(f"Cannot {action} the cache in {root}", remedy):
        yield root


def _about(entry: Stored) -> str:
    manifest = read_manifest(entry.path)
    version = manifest.get("format_version")
    if not isinstance(version, int):
        return "(damaged)"
    if version != FORMAT_VERSION:
        return f"(format {version}, from another version of trt-fuse)"
    return "".join(c if c.isprintable() else "?" for c in str(manifest.get("label", "")))


def _total(entries: Sequence[Stored]) -> str:
    size = spell_size(sum(entry.size for entry in entries))
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {size}"

"""Stores a finished build in the cache, and restores it from there."""

import dataclasses
import hashlib
import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trt_fuse.builder.artifacts.record import Record
from trt_fuse.builder.artifacts.writer import BuildArtifacts, Destination
from trt_fuse.builder.cache.key import CacheKey
from trt_fuse.builder.cache.store import Claim
from trt_fuse.builder.cache.timings import CannotMerge, merged_timings
from trt_fuse.builder.common.child import Progress
from trt_fuse.builder.common.paths import protect_inputs
from trt_fuse.builder.common.results import BuildResult
from trt_fuse.builder.common.typed_json import from_json

KIND = "engine"

# `store`, with its claim and key filled in.
Store = Callable[[Path, BuildArtifacts, bytes], tuple[str, ...]]

_PLAN, _BUILD, _TIMINGS = "plan", "build.json", "timings"
_SOFTWARE_CHANGED = (
    "trt-fuse, or a package that it uses, changed while this process ran, so the engine was not "
    "cached. A new process will cache it."
)


def store(
    claim: Claim, key: CacheKey, plan: Path, artifacts: BuildArtifacts, first_timings: bytes
) -> tuple[str, ...]:
    """Stores a build, unless its inputs changed while it ran. Returns warnings.

    `first_timings` is the timing cache that the build started with.
    """
    if changed := key.changed_file():
        return (f"{changed} changed during the build, so the engine was not cached.",)
    if key.software_has_changed():
        return (_SOFTWARE_CHANGED,)
    result, record = dataclasses.asdict(artifacts.result), dataclasses.asdict(artifacts.record)
    del result["engine"], result["cache"]
    build = {"result": result, "record": record, "first_timings": _digest(first_timings)}

    def fill(folder: Path) -> None:
        shutil.copyfile(plan, folder / _PLAN)
        (folder / _BUILD).write_text(json.dumps(build))
        (folder / _TIMINGS).write_bytes(artifacts.timing_cache)

    claim.store(fill, f"{key.model.path.name} ({key.backend.name})")
    return claim.warnings


def restore(
    folder: Path, key: CacheKey, destination: Destination, progress: Progress
) -> BuildResult | None:
    """Writes what the stored build wrote. Returns None, and writes nothing, if it can't."""
    progress("Copying the engine from the cache", None)
    data_files = [file.path for file in key.data]
    protect_inputs(destination.files, key.model.path, key.options.input_files, data_files)
    try:
        build = json.loads((folder / _BUILD).read_bytes())
        timings = (folder / _TIMINGS).read_bytes()
        plan = (folder / _PLAN).open("rb")
    except OSError:  # the entry's lock doesn't stop rm -r
        return None
    with plan, suppress(CannotMerge), destination.writing() as drafts:
        own = destination.read_timing_cache()
        if own not in (b"", timings) and _digest(own) != build["first_timings"]:
            timings = merged_timings(key.backend, own, timings, progress)
        with drafts.plan.open("wb") as copy:
            shutil.copyfileobj(plan, copy)
        # The code is part of the key, so the fields are those of today's classes.
        result = from_json(BuildResult, build["result"] | {"engine": drafts.plan, "cache": "hit"})
        return drafts.finish(BuildArtifacts(result, from_json(Record, build["record"]), timings))
    return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()

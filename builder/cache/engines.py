"""An engine's entry: how a build goes into the cache, and how it comes out again."""

import dataclasses
import hashlib
import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trt_fuse.builder.artifacts.outputs import BuildArtifacts, Outputs
from trt_fuse.builder.cache.key import CacheKey
from trt_fuse.builder.cache.store import Claim
from trt_fuse.builder.cache.timings import CannotMerge, merged_timings
from trt_fuse.builder.common.candidates import Candidate
from trt_fuse.builder.common.check_result import Check
from trt_fuse.builder.common.child import Progress
from trt_fuse.builder.common.results import BuildResult
from trt_fuse.graph_passes.precision.result import Conversion
from trt_fuse.graph_passes.report import Fused, Repair, Report, Skipped

KIND = "engine"

_PLAN, _BUILD, _TIMINGS = "plan", "build.json", "timings"
_SOFTWARE_CHANGED = (
    "trt-fuse, or a package that it uses, changed while this process ran, so the engine was not "
    "cached. A new process will cache it."
)


def keep(
    claim: Claim, described: CacheKey, plan: Path, product: BuildArtifacts, first_timings: bytes
) -> tuple[str, ...]:
    """Stores the build, unless it may not be the one that was described. Returns warnings."""
    if changed := described.changed_file():
        return (f"{changed} changed during the build, so the engine was not cached.",)
    if described.software_has_changed():
        return (_SOFTWARE_CHANGED,)
    result = dataclasses.asdict(product.result)
    del result["engine"], result["cache"]
    build = {"result": result, "record": product.record, "first_timings": _digest(first_timings)}

    def fill(folder: Path) -> None:
        shutil.copyfile(plan, folder / _PLAN)
        (folder / _BUILD).write_text(json.dumps(build))
        (folder / _TIMINGS).write_bytes(product.timing_cache)

    claim.store(fill, f"{described.request.model.name} ({described.backend.name})")
    return claim.warnings


def restore(
    folder: Path, described: CacheKey, outputs: Outputs, progress: Progress
) -> BuildResult | None:
    """Writes what the build wrote. With None, nothing is written and the build has to run."""
    progress("Copying the engine from the cache", None)
    try:
        build = json.loads((folder / _BUILD).read_bytes())
        timings = (folder / _TIMINGS).read_bytes()
        plan = (folder / _PLAN).open("rb")
    except OSError:  # a pin doesn't stop rm -r
        return None
    data_files = [file.path for file in described.data]
    with plan, suppress(CannotMerge), outputs.staged(described.request, data_files) as drafts:
        own = outputs.read_timing_cache()
        if own not in (b"", timings) and _digest(own) != build["first_timings"]:
            timings = merged_timings(described.backend, own, timings, progress)
        with drafts.plan.open("wb") as copy:
            shutil.copyfileobj(plan, copy)
        result = _result(build["result"], drafts.plan)
        return drafts.finish(BuildArtifacts(result, build["record"], timings))
    return None


def _result(stored: Mapping[str, Any], plan: Path) -> BuildResult:
    """The code is part of the key, so the fields are those of today's classes."""
    fields = _with_tuples(stored)
    report, conversion = fields["report"], fields["conversion"]
    fields |= {
        "report": Report(
            tuple(Fused(**site) for site in report["fused"]),
            tuple(Skipped(**site) for site in report["skipped"]),
        ),
        "conversion": conversion and Conversion(**conversion),
        "repairs": tuple(Repair(**repair) for repair in fields["repairs"]),
        "checks": tuple(Check(**check) for check in fields["checks"]),
        "candidates": tuple(Candidate(**candidate) for candidate in fields["candidates"]),
    }
    return BuildResult(**fields, engine=plan, cache="hit")


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_tuples(item) for name, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()

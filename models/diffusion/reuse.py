"""Reuses the engines in a pipeline's output folder, since the largest don't fit in the cache.

pipeline.json has a `build_id` for each part: a digest of its cache key and its engine's bytes.
"""

from contextlib import suppress
from pathlib import Path

from trt_fuse.builder.artifacts.record import Record, read_record
from trt_fuse.builder.cache.engines import KIND
from trt_fuse.builder.cache.key import CacheKey
from trt_fuse.builder.cache.manifest import Key
from trt_fuse.builder.cache.store import open_cache
from trt_fuse.builder.common.check_result import Check
from trt_fuse.builder.common.paths import file_digest
from trt_fuse.builder.common.results import BuildResult
from trt_fuse.builder.common.typed_json import from_json
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.report import Report
from trt_fuse.models.diffusion.manifest import read_entries


def build_id(key: CacheKey | None, engine: Path) -> str | None:
    """Returns None if the engine may not be the one that `key` describes."""
    if key is None or key.changed_file() or key.software_has_changed():
        return None
    return _id_of(key, file_digest(engine))


def read_build_ids(folder: Path) -> dict[str, str | None]:
    """Returns each part's, or nothing if the folder has no readable pipeline.json."""
    with suppress(InputError):
        return {part.name: entry.build_id for part, entry in read_entries(folder).items()}
    return {}


def reusable_build(key: CacheKey | None, engine: Path, its_id: str | None) -> BuildResult | None:
    """Returns the result of `engine`'s build, if building for `key` would give the same."""
    if key is None or its_id is None:
        return None
    if open_cache().has(KIND, key.description):  # the cache has its timings too
        return None
    with suppress(InputError):  # what is missing or damaged is built again
        record = read_record(engine)
        if record and its_id == _id_of(key, record.engine_sha256):
            return _result_of(record, engine)
    return None


def _id_of(key: CacheKey, engine_sha256: str) -> str:
    return Key(KIND, {"key": key.description, "engine": engine_sha256}).digest


def _result_of(record: Record, engine: Path) -> BuildResult:
    checks = ({"name": name, **vars(check)} for name, check in record.checks.items())
    return BuildResult(
        Report(record.fusions.fused, record.fusions.skipped, record.fusions.lossy),
        record.warnings,
        tuple(from_json(Check, check) for check in checks),
        engine,
        record.backend,
        record.plugin_layers,
        cache="hit",
        conversion=record.precision,
        repairs=record.repairs,
    )

"""Describes a build by all that could change its engine or its checks, and by nothing else.

Files count by content, never by name or date. Where the files go doesn't count, nor does the
timing cache, which every build changes.
"""

import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trt_fuse.builder.cache import model_digest as outline
from trt_fuse.builder.cache.machine import code_on_disk, machine, running_code
from trt_fuse.builder.cache.manifest import JSON
from trt_fuse.builder.cache.model_digest import ModelDigest, outline_of
from trt_fuse.builder.cache.snapshot import Snapshot, first_changed
from trt_fuse.builder.cache.store import Cache
from trt_fuse.builder.common.backends import Backend, select_backend
from trt_fuse.builder.common.paths import input_files
from trt_fuse.builder.common.shapes import parse_shapes
from trt_fuse.builder.request import Request, fusion_names
from trt_fuse.errors import InputError


@dataclass(frozen=True)
class CacheKey:
    """Two requests with equal descriptions make the same engine."""

    request: Request
    backend: Backend
    description: Mapping[str, JSON]
    outline: ModelDigest
    outline_key: Mapping[str, JSON]
    model: Snapshot
    data: Sequence[Snapshot]
    feeds: Sequence[Snapshot]

    def changed_file(self) -> Path | None:
        """A file that is no longer as it was described."""
        return self._changed_source() or first_changed(self.data)

    def software_has_changed(self) -> bool:
        """A build's child processes import whatever is installed by the time that they start."""
        with suppress(OSError, InputError):
            now = {"code": code_on_disk(), "machine": machine(self.backend)}
            return any(self.description[part] != value for part, value in now.items())
        return True

    def remember(self, cache: Cache) -> None:
        """Spares the next request that is spelled alike from loading the model."""
        with cache.claim(outline.KIND, self.outline_key) as claim:
            if not (claim.found or self._changed_source() or self.software_has_changed()):
                claim.store(self.outline.write, self.request.model.name)

    def _changed_source(self) -> Path | None:
        if _input_files(self.request) != [feed.path for feed in self.feeds]:
            return self.request.inputs
        return first_changed([self.model, *self.feeds])


def describe(request: Request, cache: Cache) -> CacheKey | None:
    """None if the request is faulty, which the build will explain, or reads from a pipe."""
    try:
        backend = select_backend(request.backend)
        model = Snapshot.of(request.model)
        feeds = [*map(Snapshot.of, _input_files(request))]
        outline_key: dict[str, JSON] = {
            "code": running_code(),
            "model": model.digest,
            "shapes": [parse_shapes(spec, "shapes") for spec in request.shapes],
            "outputs": None if request.outputs is None else list(request.outputs),
            "inputs": None if request.inputs is None else [feed.digest for feed in feeds],
        }
        with cache.lookup(outline.KIND, outline_key) as known:
            found = ModelDigest.read(known) if known else outline_of(request, model.digest)
        data = [Snapshot.of(request.model.parent / name) for name in found.data_files]
        description: dict[str, JSON] = {
            "graph": found.graph,
            "external_data": [file.digest for file in data],
            "profile": found.profile,
            "inputs": outline_key["inputs"],
            "outputs": outline_key["outputs"],
            "options": _options(request),
            "kernels": [[kernel.name, kernel.fingerprint] for kernel in request.kernels],
            "code": running_code(),
            "machine": machine(backend),
        }
    except (OSError, InputError):
        return None
    return CacheKey(request, backend, description, found, outline_key, model, data, feeds)


def _options(request: Request) -> dict[str, JSON]:
    return {
        "fusions": sorted(fusion_names(request.fusions)),
        "max_builds": operator.index(request.max_builds),
        "precision": request.precision,
        "check": bool(request.check),
        "rtol": None if request.rtol is None else float(request.rtol),
        "atol": None if request.atol is None else float(request.atol),
    }


def _input_files(request: Request) -> list[Path]:
    return [] if request.inputs is None else input_files(request.inputs)

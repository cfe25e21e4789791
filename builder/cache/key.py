"""An engine's cache key: all that could change the engine or its checks, and nothing else.

Files count by content, never by name or date. Where the outputs go doesn't count, nor does the
timing cache, which every build changes.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trt_fuse.builder.cache import model_digest
from trt_fuse.builder.cache.machine import code_on_disk, machine, running_code
from trt_fuse.builder.cache.manifest import JSON
from trt_fuse.builder.cache.model_digest import ModelDigest, digest_model
from trt_fuse.builder.cache.snapshot import Snapshot, first_changed
from trt_fuse.builder.cache.store import Cache
from trt_fuse.builder.common.backends import Backend
from trt_fuse.builder.common.paths import input_files
from trt_fuse.builder.options import BuildOptions
from trt_fuse.errors import InputError


@dataclass(frozen=True)
class CacheKey:
    """Two builds with equal descriptions make the same engine."""

    description: Mapping[str, JSON]
    options: BuildOptions
    backend: Backend
    digest: ModelDigest
    digest_key: Mapping[str, JSON]
    model: Snapshot
    data: Sequence[Snapshot]
    feeds: Sequence[Snapshot]

    def changed_file(self) -> Path | None:
        """Returns a file that has changed since the key was made, if there is one."""
        return self._changed_source() or first_changed(self.data)

    def software_has_changed(self) -> bool:
        """Whether an upgrade has come since. A build's child processes would have imported it."""
        with suppress(OSError, InputError):
            now = {"code": code_on_disk(), "machine": machine(self.backend)}
            return any(self.description[part] != value for part, value in now.items())
        return True

    def store_model_digest(self, cache: Cache) -> None:
        """Caches the model's digest, so that the next such build needn't load the model."""
        with cache.claim(model_digest.KIND, self.digest_key) as claim:
            if not (claim.found or self._changed_source() or self.software_has_changed()):
                claim.store(self.digest.write, self.model.path.name)

    def _changed_source(self) -> Path | None:
        if _feed_files(self.options) != [feed.path for feed in self.feeds]:
            return self.options.inputs
        return first_changed([self.model, *self.feeds])


def cache_key(
    path: Path, options: BuildOptions, kernels: Mapping[str, str], backend: Backend, cache: Cache
) -> CacheKey | None:
    """Returns a build's key. `kernels` maps each kernel's name to its fingerprint, in order.

    There is no key for input from a pipe, or for bad input, which the build will explain.
    """
    try:
        model = Snapshot.of(path)
        feeds = [*map(Snapshot.of, _feed_files(options))]
        settings = options.settings()
        digest_key: dict[str, JSON] = {
            "code": running_code(),
            "model": model.digest,
            "shapes": options.requested_profiles,
            "outputs": settings["outputs"],
            "inputs": None if options.inputs is None else [feed.digest for feed in feeds],
        }
        with cache.lookup(model_digest.KIND, digest_key) as known:
            digest = ModelDigest.read(known) if known else digest_model(path, options, model.digest)
        data = [Snapshot.of(path.parent / name) for name in digest.data_files]
        description: dict[str, JSON] = {
            "graph": digest.graph,
            "external_data": [file.digest for file in data],
            "profiles": digest.profiles,
            "inputs": digest_key["inputs"],
            "options": settings,
            "kernels": [list(kernel) for kernel in kernels.items()],
            "code": running_code(),
            "machine": machine(backend),
        }
    except (OSError, InputError):
        return None
    return CacheKey(description, options, backend, digest, digest_key, model, data, feeds)


def _feed_files(options: BuildOptions) -> list[Path]:
    return [] if options.inputs is None else input_files(options.inputs)

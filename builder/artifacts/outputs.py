"""The files that a build writes, all or none, whether it makes the engine or copies it."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trt_fuse.builder.common.backends import BACKENDS
from trt_fuse.builder.common.paths import protect_inputs, record_path
from trt_fuse.builder.common.results import BuildResult
from trt_fuse.builder.request import Request
from trt_fuse.errors import InputError
from trt_fuse.files import staged_files


@dataclass(frozen=True)
class BuildArtifacts:
    """All that a build yields besides the plan. Nothing in it depends on where it is written."""

    result: BuildResult
    record: Mapping[str, Any]
    timing_cache: bytes


# Is offered the plan, the product and the timings that the build began with. Returns warnings.
Keep = Callable[[Path, BuildArtifacts, bytes], tuple[str, ...]]


@dataclass(frozen=True)
class Drafts:
    """Fill `plan`, then `finish`."""

    plan: Path
    finish: Callable[[BuildArtifacts], BuildResult]


@dataclass(frozen=True)
class Outputs:
    engine: Path
    timing_cache: Path | None = None
    triton_repo: Path | None = None
    kernel_files: Sequence[Path] = ()  # inputs, which must not be overwritten

    @contextmanager
    def staged(
        self, request: Request, data_files: Sequence[Path] | None = None
    ) -> Iterator[Drafts]:
        """A bad path fails here, before the long work."""
        files = [self.engine, record_path(self.engine), *filter(None, [self.timing_cache])]
        triton = None
        if self.triton_repo is not None:
            from trt_fuse.builder.artifacts.triton import TritonModel

            triton = TritonModel(self.triton_repo, self.engine.stem)
        others = [*filter(None, [request.inputs]), *self.kernel_files]
        written = [*files, *(triton.files if triton else ())]
        protect_inputs(written, request.model, others, data_files)
        with ExitStack() as writing:
            if triton:
                writing.enter_context(triton.folders())
            stage = writing.enter_context(staged_files())
            plan, record, *timing_caches = map(stage, files)
            fill_triton = triton.staged(stage) if triton else None

            def finish(product: BuildArtifacts) -> BuildResult:
                result = dataclasses.replace(product.result, engine=self.engine)
                fields = {**product.record, "cache": result.cache}
                record.write_text(json.dumps(fields, indent=2) + "\n")
                for draft in timing_caches:
                    draft.write_bytes(product.timing_cache)
                if fill_triton is None:
                    return result
                config, warnings = _for_triton(self.engine.stem, product)
                fill_triton(plan, config)
                return dataclasses.replace(result, warnings=(*result.warnings, *warnings))

            yield Drafts(plan, finish)

    def read_timing_cache(self) -> bytes:
        try:
            return b"" if self.timing_cache is None else self.timing_cache.read_bytes()
        except FileNotFoundError:
            return b""
        except OSError as error:
            raise InputError(
                f"Cannot read {self.timing_cache}: {error.strerror}. Choose another path."
            ) from error


def _for_triton(name: str, product: BuildArtifacts) -> tuple[str, list[str]]:
    from trt_fuse.builder.artifacts.record import bindings_in, profile_in
    from trt_fuse.builder.artifacts.triton import NOT_FOR_RTX
    from trt_fuse.builder.artifacts.triton_config import config_text

    config = config_text(name, bindings_in(product.record), profile_in(product.record))
    return config, [] if BACKENDS[product.result.backend].loads_in_triton else [NOT_FOR_RTX]

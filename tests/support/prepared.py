"""Runs the builder's prepare step on a model that is already in memory."""

import tempfile
from pathlib import Path

from trt_fuse.builder import steps
from trt_fuse.builder.common.child import no_progress
from trt_fuse.builder.options import BuildOptions

_SCRATCH = tempfile.TemporaryDirectory()


def prepare(model, fusions, **options):
    return steps.prepare(
        steps.Loaded(model, BuildOptions(**options), (), lambda: Path(_SCRATCH.name), no_progress),
        fusions,
    )

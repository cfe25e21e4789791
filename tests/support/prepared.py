"""Runs the builder's prepare step on a model that is already in memory."""

from pathlib import Path

from trt_fuse.builder import steps
from trt_fuse.builder.common.child import no_progress
from trt_fuse.builder.options import BuildOptions


def prepare(model, fusions, **options):
    return steps.prepare(
        steps.Loaded(model, BuildOptions(**options), (), Path, no_progress), fusions
    )

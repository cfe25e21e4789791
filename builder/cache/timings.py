"""Adds a cached build's tactic timings to the user's timing cache, as the build would have."""

import functools

from trt_fuse.builder.common.backends import Backend
from trt_fuse.builder.common.child import ChildFailed, Progress, run_in_child
from trt_fuse.builder.trt.load_backend import import_tensorrt
from trt_fuse.errors import TrtFuseError

_MAGIC_BYTES = 4


class CannotMerge(TrtFuseError):
    """The user's file isn't a timing cache for this backend and GPU. A real build explains why."""


def merged_timings(backend: Backend, own: bytes, cached: bytes, progress: Progress) -> bytes:
    # TensorRT takes any bytes for an empty cache, and the user's file would then be replaced.
    if own[:_MAGIC_BYTES] != cached[:_MAGIC_BYTES]:
        raise CannotMerge
    progress("Adding to the timing cache", None)
    try:
        return run_in_child(functools.partial(_merge, backend, own, cached))
    except ChildFailed as error:
        raise CannotMerge from error


def _merge(backend: Backend, own: bytes, cached: bytes, progress: Progress) -> bytes:
    import_tensorrt(backend)
    from polygraphy.backend.trt import create_network

    builder, _ = create_network(strongly_typed=True)
    config = builder.create_builder_config()
    merged, added = map(config.create_timing_cache, (own, cached))
    if merged is None or not config.set_timing_cache(merged, ignore_mismatch=False):
        raise CannotMerge
    if not merged.combine(added, ignore_mismatch=False):
        raise CannotMerge
    return bytes(merged.serialize())

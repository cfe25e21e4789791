"""Makes one engine: checks the rewrite, builds it, and checks the plan."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trt_fuse.builder.backends import Backend
from trt_fuse.builder.checks.checker import Checker
from trt_fuse.builder.checks.result import Check, require_no_failure
from trt_fuse.builder.child import ChildFailed, HeadedProgress, Progress, run_in_child
from trt_fuse.builder.prepare import Prepared
from trt_fuse.builder.protos import plugin_nodes, serialize
from trt_fuse.builder.signature import Tensors
from trt_fuse.builder.tensorrt_jobs.build_plan import BuildJob, Built, Range
from trt_fuse.errors import TrtFuseError
from trt_fuse.graph_passes.fusions.pointwise import is_unparsable
from trt_fuse.graph_passes.ir.graph import label_of
from trt_fuse.graph_passes.model_io import Model
from trt_fuse.graph_passes.proto_walk import model_nodes

_MAX_SHAPE_TENSOR_VALUES = 64  # TensorRT's limit


@dataclass(frozen=True)
class Made:
    plan: Path
    prepared: Prepared
    built: Built
    checks: tuple[Check, ...]


@dataclass
class EngineMaker:
    """Each build adds to `timing_cache`, so later ones are quicker and pick the same tactics."""

    backend: Backend
    checker: Checker
    progress: HeadedProgress
    timing_cache: bytes = b""

    def make(self, prepared: Prepared, plan: Path) -> Made:
        before = [self.checker.graph(prepared), self.checker.sites(prepared)]
        require_no_failure([*before, Check("engine", "not run", "no engine was built")])
        built = _build_plan(self.backend, prepared, self.timing_cache, plan, self.progress)
        self.timing_cache = built.timing_cache
        checks = (*before, self.checker.engine(self.backend, plan))
        require_no_failure(checks)
        return Made(plan, prepared, built, checks)


def _build_plan(
    backend: Backend, prepared: Prepared, timing_cache: bytes, plan: Path, progress: Progress
) -> Built:
    model = prepared.fused if backend.takes_plugins else prepared.expanded
    profile = prepared.profile
    job = BuildJob(
        backend=backend,
        model=serialize(model.proto),
        data_folder=model.folder,
        # The second is what the parser calls a node that has no name.
        plugin_nodes=[node.name or f"node_of_{node.output[0]}" for node in plugin_nodes(model)],
        shapes={
            name: (profile.min[name], opt, profile.max[name]) for name, opt in profile.opt.items()
        },
        values=_value_ranges(prepared.feeds),
        timing_cache=timing_cache,
        plan=plan,
        fusible=_unparsable_nodes(prepared.original),
    )
    try:
        return run_in_child(job, progress)
    except ChildFailed as error:
        remedies = ["--fusions none"] * bool(prepared.report.fused)
        remedies += ["a narrower range of shapes"] * (profile.min != profile.max)
        raise TrtFuseError(
            f"{backend.title} failed to build the engine for the profile ({profile}): {error}\n"
            f"Try {' or '.join(remedies) or 'other shapes, or another export of the model'}."
        ) from error


def _unparsable_nodes(model: Model) -> dict[str, str]:
    """The first of each op."""
    nodes = list(filter(is_unparsable, model_nodes(model.proto)))
    return {node.op_type: label_of(node) for node in reversed(nodes)}


def _value_ranges(feeds: Sequence[Tensors]) -> dict[str, Range]:
    """The range of values of each input that TensorRT may take for a shape tensor."""
    ranges: dict[str, Range] = {}
    for name, first in feeds[0].items() if feeds else ():
        is_small_integer = first.dtype.kind in "ib" and first.size <= _MAX_SHAPE_TENSOR_VALUES
        if is_small_integer and all(feed[name].shape == first.shape for feed in feeds):
            values = np.array([feed[name].reshape(-1) for feed in feeds], np.int64)
            ranges[name] = (values.min(0).tolist(), values[0].tolist(), values.max(0).tolist())
    return ranges

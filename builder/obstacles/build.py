"""Has TensorRT build a prepared model in a child process, and explains a failure."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx

from trt_fuse.builder.common.backends import Backend
from trt_fuse.builder.common.child import ChildFailed, Progress, run_in_child
from trt_fuse.builder.common.profile import Profile, envelope
from trt_fuse.builder.common.protos import plugin_nodes, serialize
from trt_fuse.builder.common.signature import Tensors
from trt_fuse.builder.obstacles.explain import explain_failure, explain_refusal
from trt_fuse.builder.obstacles.remedies import parses_but_never_builds
from trt_fuse.builder.obstacles.survey import MAX_SHAPE_TENSOR_VALUES
from trt_fuse.builder.rewrite.prepared import Prepared
from trt_fuse.builder.trt.build_plan import Binding, BuildJob, PlanInfo
from trt_fuse.builder.trt.parse import Refused
from trt_fuse.builder.trt.profiles import Range, Ranges
from trt_fuse.errors import TrtFuseError
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.io.proto_walk import model_nodes
from trt_fuse.graph_passes.repairs.driver import repair_for_tensorrt


def is_likely_to_fail(
    backend: Backend, prepared: Prepared, timing_cache: bytes, plan: Path, progress: Progress
) -> bool:
    """Rehearses the build's first seconds. Only the build itself may refuse a model."""
    model = _model_for(backend, prepared)
    if any(parses_but_never_builds(node, backend) for node in model_nodes(model.proto)):
        return True
    try:
        run_in_child(_job(backend, prepared, timing_cache, plan, is_rehearsal=True), progress)
    except TrtFuseError:
        return True
    return False


def build_plan(
    backend: Backend, prepared: Prepared, timing_cache: bytes, plan: Path, progress: Progress
) -> PlanInfo:
    """Writes `plan`, or raises an error that names the nodes in the way and their remedies."""
    model, job = _model_for(backend, prepared), _job(backend, prepared, timing_cache, plan)
    try:
        built = run_in_child(job, progress)
    except Refused as refusal:
        ranged = set.intersection(*(set(profile.values) for profile in job.profiles))
        raise explain_refusal(backend, prepared, model, ranged, refusal) from None
    except ChildFailed as failure:
        raise explain_failure(backend, prepared, model, failure) from failure
    changed = _changed_types(prepared.reference, built.bindings)
    return dataclasses.replace(built, warnings=(*changed, *built.warnings))


def _model_for(backend: Backend, prepared: Prepared) -> Model:
    model = prepared.fused if backend.takes_plugins else prepared.expanded
    if not prepared.kernels:
        return model
    # The repairs skipped the sites of the users' kernels, and some may be standard nodes again.
    shapes = envelope(prepared.profiles)
    return repair_for_tensorrt(model, (shapes.min, shapes.max)).model


def _job(
    backend: Backend,
    prepared: Prepared,
    timing_cache: bytes,
    plan: Path,
    is_rehearsal: bool = False,
) -> BuildJob:
    model = _model_for(backend, prepared)
    return BuildJob(
        backend=backend,
        model=serialize(model.proto),
        data_folder=model.folder,
        # The second is what the parser calls a node that has no name.
        plugin_nodes=[node.name or f"node_of_{node.output[0]}" for node in plugin_nodes(model)],
        profiles=[_ranges(profile, prepared.feeds) for profile in prepared.profiles],
        timing_cache=timing_cache,
        plan=plan,
        options=prepared.options,
        is_rehearsal=is_rehearsal,
    )


def _ranges(profile: Profile, feeds: Sequence[Tensors]) -> Ranges:
    """A shape tensor's range of values comes from the feeds that this profile holds."""
    held = [feed for feed in feeds if profile.holds_feed(feed)]
    return Ranges.of(profile, _value_ranges(held))


def _changed_types(model: Model, bindings: Sequence[Binding]) -> Iterator[str]:
    """Yields a warning for each input or output whose type in the engine is not the model's."""
    graph = model.proto.graph
    declared = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.output)}
    for binding in bindings:
        if not declared.get(binding.name):
            continue
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared[binding.name]).name
        if dtype != binding.dtype:
            role, verb = ("Input", "Pass") if binding.is_input else ("Output", "Read")
            yield (
                f"{role} {binding.name!r} is {dtype} in the model and {binding.dtype} in the "
                f"engine. {verb} it as {binding.dtype}."
            )


def _value_ranges(feeds: Sequence[Tensors]) -> dict[str, Range]:
    """The range of values of each input that TensorRT may take for a shape tensor."""
    ranges: dict[str, Range] = {}
    for name, first in feeds[0].items() if feeds else ():
        is_small_integer = first.dtype.kind in "ib" and first.size <= MAX_SHAPE_TENSOR_VALUES
        if is_small_integer and all(feed[name].shape == first.shape for feed in feeds):
            values = np.array([feed[name].reshape(-1) for feed in feeds], np.int64)
            ranges[name] = (values.min(0).tolist(), values[0].tolist(), values.max(0).tolist())
    return ranges

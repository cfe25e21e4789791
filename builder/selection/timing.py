"""Times one plan against another, at the opt shapes."""

from pathlib import Path

import numpy as np

from trt_fuse.builder.checks.generated_inputs import InputGenerator
from trt_fuse.builder.checks.reference import EvaluationError
from trt_fuse.builder.common.backends import Backend
from trt_fuse.builder.common.child import run_in_child
from trt_fuse.builder.common.signature import Tensors, model_inputs
from trt_fuse.builder.rewrite.prepared import Prepared
from trt_fuse.builder.trt.time_plans import TimeJob


def time_plans(
    backend: Backend, plan: Path, reference: Path, feed: Tensors, allow_host_code: bool
) -> tuple[tuple[float, float], ...]:
    return run_in_child(TimeJob(backend, plan, reference, feed, allow_host_code))


def timing_feed(prepared: Prepared) -> Tensors:
    """Returns the user's first inputs where they have the opt shapes, and generates the rest."""
    shapes, inputs = prepared.profile.opt, model_inputs(prepared.original.proto.graph)
    first = prepared.feeds[0] if prepared.feeds else {}
    given = {name: array for name, array in first.items() if array.shape == shapes[name]}
    if len(given) == len(inputs):
        return given
    try:
        return InputGenerator(prepared.original, inputs)(shapes) | given
    except EvaluationError:  # 0 is in range for any table
        return {i.name: np.zeros(shapes[i.name], i.dtype) for i in inputs} | given

"""Runs a model and its conversion under `onnx.reference`, which really computes in 16 bits."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import trt_fuse
from support.builder_models import saved


class MatMul(OpRun):
    """Sums in FP32, as tensor cores do. NumPy would give BF16 operands an FP32 result."""

    op_domain = ""

    def _run(self, left, right):
        assert left.dtype == right.dtype
        return (np.matmul(left.astype(np.float32), right.astype(np.float32)).astype(left.dtype),)


def run(model, feed):
    """Returns every tensor of the main graph, by name."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model, new_ops=[MatMul]).run(None, feed, intermediate=True)


def converted(model, folder, precision, **options):
    output = folder / "converted.onnx"
    options |= {"fusions": "none", "precision": precision, "check": False}
    trt_fuse.fuse(saved(model, folder), output, **options)
    return onnx.load(output)

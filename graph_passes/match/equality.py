"""Proves that two tensors are equal, where an exporter has written the same nodes twice."""

import numpy as np

from trt_fuse.graph_passes.ir.evaluation import evaluate, is_deterministic
from trt_fuse.graph_passes.ir.graph import Graph, Value

_MAX_COMPARISONS = 1024


def same_values(graph: Graph, a: Value, b: Value) -> bool:
    """Whether `a` and `b` are equal constants, or the same function of equal tensors."""
    pending, seen = [(a, b)], set()
    while pending:
        x, y = pair = pending.pop()
        if x is y or pair in seen or not (x.name or y.name):
            continue
        seen.add(pair)
        if x.dtype != y.dtype or len(seen) > _MAX_COMPARISONS:
            return False
        if _is_same_call(x, y) and x.producer and y.producer and not _is_known(x):
            pending += zip(x.producer.inputs, y.producer.inputs, strict=True)
            continue
        first, second = (v.data if _is_known(v) else evaluate(graph, v) for v in pair)
        if first is None or second is None or not np.array_equal(first, second):
            return False
    return True


def _is_known(value: Value) -> bool:
    return value.data is not None and None not in value.data.ravel().tolist()


def _is_same_call(x: Value, y: Value) -> bool:
    a, b = x.producer, y.producer
    if a is None or b is None or not is_deterministic(a) or a.op == "Constant":
        return False
    return (a.op, a.attrs, len(a.inputs), len(a.outputs), a.outputs.index(x)) == (
        (b.op, b.attrs, len(b.inputs), len(b.outputs), b.outputs.index(y))
    )

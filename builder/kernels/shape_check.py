"""Checks a kernel's requirements and output shapes against a graph's symbolic shapes."""

import functools
from collections.abc import Iterable, Sequence

from trt_fuse.graph_passes.ir import dims
from trt_fuse.graph_passes.ir.dims import Dim, Shape
from trt_fuse.plugins.jit import extent
from trt_fuse.plugins.jit.program import Launch, Size

_MAX_THREADS = 1024


def find_mismatch(launch: Launch, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> str | None:
    """Returns why the kernel may not suit tensors of these shapes, or None if it does."""
    apply = functools.cache(_apply)  # so that a size which can't be worked out equals itself

    def evaluate(sizes: Iterable[Size]) -> Shape:
        return tuple(extent.evaluate(extent.postfix_of(size), inputs, apply) for size in sizes)

    for requirement in launch.requirements:
        if difference := _difference(evaluate(requirement.left), evaluate(requirement.right)):
            return f"the kernel needs {requirement.need}, and {difference}"
    for index, (declared, actual) in enumerate(zip(launch.output_shapes, outputs, strict=True)):
        if difference := _difference(evaluate(declared), actual):
            return f"the kernel's output {index} must have the graph's shape, and {difference}"
    (threads,) = evaluate([launch.threads])
    if isinstance(threads, int) and not 0 < threads <= _MAX_THREADS:
        return f"the kernel asks for {threads} threads a block, and CUDA has 1 to {_MAX_THREADS}"
    return None


def _difference(left: Shape, right: Shape) -> str | None:
    verb = "is not" if dims.conflict(left, right) else "isn't known to be"
    return None if left == right else f"{dims.describe(left)} {verb} {dims.describe(right)}"


def _apply(word: str, a: Dim, b: Dim) -> Dim:
    if word.endswith("_div") and b == 0:
        return dims.unknown()
    if isinstance(a, int) and isinstance(b, int):
        return extent.OPERATORS[word](a, b)
    if any(isinstance(size, int) and size < 0 for size in (a, b)):
        return dims.unknown()
    if word == "*":
        return dims.product([a, b])
    if word.endswith("_div") and (exact := dims.quotient(a, b)) is not None:
        return exact
    if word == "+" and 0 in (a, b):
        return a or b
    if word == "-" and isinstance(b, int):
        return dims.shortened(a, b)
    if a == b:
        return {"+": dims.product([2, a]), "-": 0}.get(word, a)
    return dims.unknown()

"""Multiplies the last axis of `a` by one matrix."""

from trt_fuse.plugins.spec import FLAG, Array, OpSpec


def _reference(a: Array, b: Array, *, transpose_b: int) -> list[Array]:
    return [a @ (b.swapaxes(-1, -2) if transpose_b else b)]


SPEC = OpSpec(
    name="matmul",
    plugin="DenseMatMul",
    attributes={"transpose_b": FLAG},
    min_rank=2,
    reference=_reference,
    opt_in=True,
)

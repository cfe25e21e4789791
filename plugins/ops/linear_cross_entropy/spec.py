"""An LM head and its cross entropy, computed without writing the logits."""

from trt_fuse.plugins.ops.softmax_cross_entropy import spec as loss
from trt_fuse.plugins.spec import FLAG, Array, OpSpec


def _reference(
    x: Array,
    weight: Array,
    labels: Array,
    bias: Array | float = 0,
    *,
    with_bias: int,
    reduction: str,
    ignore_index: int,
) -> list[Array]:
    logits = x @ weight.T + (bias if with_bias else 0)
    attributes = {"axis": -1, "reduction": reduction, "ignore_index": ignore_index}
    return loss.SPEC.evaluate(attributes, [logits, labels])


SPEC = OpSpec(
    name="linear_cross_entropy",
    plugin="LinearCrossEntropy",
    attributes={"with_bias": FLAG, "reduction": loss.REDUCTION, "ignore_index": loss.IGNORE_INDEX},
    min_rank=2,
    reference=_reference,
)

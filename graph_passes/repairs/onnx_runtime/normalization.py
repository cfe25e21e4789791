"""Layer, RMS and group normalization, with the sums and embeddings that are fused into them."""

from trt_fuse.graph_passes.fusions.common.norms import write_group_norm
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Value, require
from trt_fuse.graph_passes.ir.inference import schema_of
from trt_fuse.graph_passes.repairs.onnx_runtime.formula import (
    MICROSOFT,
    Formula,
    defines,
    fixed_size,
    rank_of,
)
from trt_fuse.graph_passes.repairs.onnx_runtime.linear import to_channels_first, to_channels_last


@defines("LayerNormalization", stash_type=1)
def layer_norm(
    f: Formula,
    x: Value,
    gamma: Value,
    beta: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> list[Value]:
    """ONNX Runtime also has this before opset 17. There, the result is of gamma's type."""
    axes, wide = _axes_from(x, axis), f.widen(x)
    mean = f.along("ReduceMean", wide, axes)
    y, inverse = _divide_by_rms(f, f("Sub", wide, mean), axes, epsilon)
    if schema_of("LayerNormalization", f.opset) and x.dtype == gamma.dtype:
        y = f("LayerNormalization", x, gamma, *filter(None, [beta]), axis=axis, epsilon=epsilon)
    else:
        y = f.sum(f("Mul", y, f.cast(gamma, y.dtype)), beta and f.cast(beta, y.dtype))
    return [f.cast(y, gamma.dtype), f.cast(mean, dtypes.FP32), inverse]


@defines("SimplifiedLayerNormalization", stash_type=1)
def rms_norm(
    f: Formula, x: Value, gamma: Value, *, axis: int = -1, epsilon: float = 1e-5
) -> list[Value]:
    y, inverse = _divide_by_rms(f, f.widen(x), _axes_from(x, axis), epsilon)
    if schema_of("RMSNormalization", f.opset) and x.dtype == gamma.dtype:
        return [f("RMSNormalization", x, gamma, axis=axis, epsilon=epsilon), inverse]
    return [f("Mul", f.cast(y, gamma.dtype), gamma), inverse]


@defines(MICROSOFT + "SkipLayerNormalization")
def skip_layer_norm(
    f: Formula,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = f.sum(x, bias, skip)
    return [*layer_norm(f, total, gamma, beta, epsilon=epsilon), total]


@defines(MICROSOFT + "SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    f: Formula,
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = f.sum(x, bias, skip)
    y, inverse = rms_norm(f, total, gamma, epsilon=epsilon)
    mean = f("Expand", f.constant(0, inverse.dtype), f("Shape", inverse))
    return [y, mean, inverse, total]


@defines(MICROSOFT + "EmbedLayerNormalization")
def embed_layer_norm(
    f: Formula,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # only ONNX Runtime's shape inference reads it
) -> list[Value]:
    require(rank_of(ids) == 2, "ids of shape (batch, tokens)")
    require(bool(segment_ids) == bool(segments), "segment ids and their embedding, or neither")
    total = f.sum(
        f("Gather", words, ids),
        f("Gather", positions, position_ids or f.range(f.size(ids, 1))),
        segments and segment_ids and f("Gather", segments, segment_ids),
    )
    kept = f.cast(f("Equal", mask, 1), dtypes.INT32) if mask else f.scale(ids, 0)
    lengths = f.along("ReduceSum", kept, [1], keepdims=0)
    return [layer_norm(f, total, gamma, beta, epsilon=epsilon)[0], lengths, total]


@defines(MICROSOFT + "GroupNorm", MICROSOFT + "SkipGroupNorm")
def group_norm(
    f: Formula,
    x: Value,
    gamma: Value,
    beta: Value,
    skip: Value | None = None,
    bias: Value | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[Value]:
    require(rank_of(x) == 4, "an input of rank 4")
    require(groups > 0 and fixed_size(gamma, 0) % groups == 0, "groups that divide the channels")
    require(activation in (0, 1), "an activation of 0 (none) or 1 (SiLU)")
    if channels_last:
        x = to_channels_first(f, x)
    if skip and rank_of(skip) == 2:
        skip = f.unsqueeze(skip, 2, 3)
    elif skip and channels_last:
        skip = to_channels_first(f, skip)
    total = f.sum(x, bias and f.unsqueeze(bias, 1, 2), skip)
    y = write_group_norm(f, total, gamma, beta, groups, epsilon, with_silu=bool(activation))
    results = [f.cast(y, x.dtype), total]
    return [to_channels_last(f, result) for result in results] if channels_last else results


def _axes_from(x: Value, axis: int) -> range:
    return range(axis if axis < 0 else axis - rank_of(x), 0)


def _divide_by_rms(f: Formula, x: Value, axes: range, epsilon: float) -> tuple[Value, Value]:
    """Also returns the reciprocal of the root mean square, in FP32."""
    require(axes, "an axis within the rank of its input")
    rms = f("Sqrt", f("Add", f.along("ReduceMean", f("Pow", x, 2), axes), epsilon))
    return f("Div", x, rms), f.cast(f("Reciprocal", rms), dtypes.FP32)

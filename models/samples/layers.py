"""The layers that the sample models are made of. Weights keep activations near unit scale."""

import math

from trt_fuse.models.samples.tracer import Tensor, Tracer

# Far enough from the defaults, 1 and 0, that a rewrite which loses gamma or beta fails its check.
_AFFINE_SPREAD = 0.2
_BIAS_SPREAD = 0.1


def linear(t: Tracer, name: str, x: Tensor, features: int, *, bias: bool = True) -> Tensor:
    *leading, fan_in = x.shape
    shape = [*leading, features]
    with t.scope(name):
        if len(shape) == 2 and bias:
            weight = t.weight("weight", [features, fan_in], fan_in**-0.5)
            offset = t.weight("bias", [features], _BIAS_SPREAD)
            return t.op("Gemm", x, weight, offset, shape=shape, transB=1)
        y = t.op("MatMul", x, t.weight("weight", [fan_in, features], fan_in**-0.5), shape=shape)
        if bias:
            y = t.op("Add", t.weight("bias", [features], _BIAS_SPREAD), y, shape=shape)
        return y


def conv(t: Tracer, name: str, x: Tensor, channels: int, kernel: int, stride: int = 1) -> Tensor:
    batch, in_channels, *image = x.shape
    image = [math.ceil(length / stride) if isinstance(length, int) else None for length in image]
    fan_in = in_channels * kernel**2
    with t.scope(name):
        return t.op(
            "Conv",
            x,
            t.weight("weight", [channels, in_channels, kernel, kernel], fan_in**-0.5),
            t.weight("bias", [channels], _BIAS_SPREAD),
            shape=[batch, channels, *image],
            kernel_shape=[kernel] * 2,
            pads=[kernel // 2] * 4,
            strides=[stride] * 2,
        )


def layer_norm(t: Tracer, name: str, x: Tensor) -> Tensor:
    with t.scope(name):
        return t.op("LayerNormalization", x, *_affine(t, [x.shape[-1]]), axis=-1, epsilon=1e-5)


def group_norm(t: Tracer, name: str, x: Tensor, groups: int, epsilon: float = 1e-5) -> Tensor:
    """Before opset 21, GroupNorm is exported as InstanceNorm over a view of the groups."""
    with t.scope(name):
        y = t.reshape(x, [0, groups, -1])
        y = t.op("InstanceNormalization", y, [1.0] * groups, [0.0] * groups, epsilon=epsilon)
        is_static = all(isinstance(length, int) for length in x.shape)
        y = t.op("Reshape", y, x.shape if is_static else t.op("Shape", x, shape=[4]), shape=x.shape)
        gamma, beta = _affine(t, [x.shape[1], 1, 1])
        return t.op("Add", t.op("Mul", y, gamma), beta)


def _affine(t: Tracer, shape: list[int]) -> tuple[Tensor, Tensor]:
    gamma = t.weight("weight", shape, _AFFINE_SPREAD, mean=1)
    return gamma, t.weight("bias", shape, _AFFINE_SPREAD)


def silu(t: Tracer, x: Tensor) -> Tensor:
    return t.op("Mul", x, t.op("Sigmoid", x))


def gelu(t: Tracer, x: Tensor) -> Tensor:
    erf = t.op("Erf", t.op("Div", x, math.sqrt(2)))
    return t.op("Mul", t.op("Mul", x, t.op("Add", erf, 1.0)), 0.5)


def geglu(t: Tracer, name: str, x: Tensor, features: int) -> Tensor:
    with t.scope(name):
        both = linear(t, "proj", x, 2 * features)
        value, gate = (
            t.op("Slice", both, [start], [start + features], [-1], shape=[*x.shape[:-1], features])
            for start in (0, features)
        )
        return t.op("Mul", value, gelu(t, gate))


def attention(
    t: Tracer, name: str, x: Tensor, context: Tensor, heads: int, mask: Tensor | None = None
) -> Tensor:
    """The tokens of `x` attend to those of `context`. `mask` is added to the scores."""
    width = x.shape[-1]
    with t.scope(name):
        batch = t.size(x, 0)

        def project(part: str, source: Tensor, *perm: int) -> Tensor:
            y = linear(t, part, source, width, bias=False)
            return t.transpose(t.reshape(y, [batch, -1, heads, width // heads]), *perm)

        query = project("to_q", x, 0, 2, 1, 3)
        key = project("to_k", context, 0, 2, 3, 1)
        value = project("to_v", context, 0, 2, 1, 3)
        scores = t.op("MatMul", query, key, shape=[*query.shape[:3], key.shape[3]])
        scores = t.op("Mul", scores, (width // heads) ** -0.5)
        if mask is not None:
            scores = t.op("Add", scores, mask)
        y = t.op("MatMul", t.op("Softmax", scores, axis=-1), value, shape=query.shape)
        y = t.reshape(t.transpose(y, 0, 2, 1, 3), [batch, t.size(x, 1), width])
        return linear(t, "to_out", y, width)

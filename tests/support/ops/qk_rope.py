import math

from support.graphs import model_of
from support.kernels import FP32, normal
from support.op_cases import OpCases, tensors

PACKED = {"input_layout": "packed", "head_size": 16, "query_heads": 2, "key_heads": 1}
HEADS, TABLE = (2, 5, 3, 8), (1, 5, 8)


def qk_rope_inputs(shape, dtype, seed=0):
    """Axis 1 of `shape` is the width of all heads, and the later ones multiply to the tokens."""
    batch, width, tokens = *shape[:2], math.prod(shape[2:])
    heads = (width,) if len(shape) == 3 else (width // 16, 16)
    return [*normal((2, batch, tokens, *heads), dtype, seed), *normal((2, 1, tokens, 16), FP32)]


def unfused():
    text = """(float16[n,3,s,8] q, float16[n,1,s,8] k, float16[n,s,4] cos, float16[n,s,4] sin)
        => (float16[n,3,s,8] y, float16[n,1,s,8] z) {
        y = RotaryEmbedding(q, cos, sin)
        z = RotaryEmbedding(k, cos, sin)
    }"""
    return [model_of(text, 23, ir_version=10)]


CASES = OpCases(
    attributes={"rotation": "halves", "output_layout": "bhsd"},
    make_inputs=qk_rope_inputs,
    required_attributes=lambda rank: PACKED if rank == 3 else {},
    stored_fields={
        "norm": "head",
        "epsilon": 0.5,
        "rotation": "halves",
        "rotary_size": 4,
        "streams": 1,
        "input_layout": "packed",
        "head_size": 8,
        "query_heads": 2,
        "key_heads": 1,
        "query_offset": 8,
        "key_offset": 24,
        "output_layout": "bhsd",
        "format_version": 1,
    },
    stored_inputs=tensors((2, 5, 32), (2, 5, 32), (8,), (8,), (1, 5, 2), (1, 5, 2)),
    large=[({"output_layout": "bhsd"}, (1024, 128, 1), {0, 1})],
    declined=[[*tensors(HEADS), *tensors(HEADS, TABLE, TABLE, dtype=FP32)]],
    refused=[
        ({}, tensors(HEADS, (2, 5, 3, 4), TABLE, TABLE), "head sizes differ"),
        ({}, tensors(HEADS, HEADS, (1, 4, 8), (1, 4, 8)), "a row for each token"),
        ({}, tensors(HEADS, HEADS, (1, 5, 2), (1, 5, 2)), "each rotated channel"),
        ({"norm": "all"}, tensors(HEADS, HEADS, (8,), (8,), TABLE, TABLE), "each channel"),
        (PACKED, tensors((2, 5, 24), (2, 5, 24), (1, 5, 8), (1, 5, 8)), "lie within"),
    ],
    unfused=unfused,
)

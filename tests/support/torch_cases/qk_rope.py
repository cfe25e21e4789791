import torch
from torch.nn import functional

from support.torch_cases import ones


def qk_rope(
    q,
    k,
    q2=None,
    k2=None,
    q_weight=None,
    k_weight=None,
    q2_weight=None,
    k2_weight=None,
    cos=None,
    sin=None,
    norm="none",
    epsilon=1e-6,
    rotation="interleaved",
    rotary_size=0,
    input_layout="bshd",
    head_size=0,
    query_heads=0,
    key_heads=0,
    query_offset=0,
    key_offset=0,
    output_layout="bshd",
):
    def normalized(x, weight, heads, offset):
        if input_layout == "packed":
            x = x.narrow(2, offset, heads * head_size).unflatten(2, (heads, head_size))
        x = x.transpose(1, 2) if input_layout == "bhsd" else x
        if norm == "none":
            return x
        rows = x.flatten(2) if norm == "all" else x
        return functional.rms_norm(rows, weight.shape, weight, epsilon).reshape(x.shape)

    def rotated(x):
        size = rotary_size or x.shape[-1]
        first, second = slice(0, size, 2), slice(1, size, 2)
        if rotation == "halves":
            first, second = slice(0, size // 2), slice(size // 2, size)

        def part(table, channels):
            return (table[..., channels] if table.shape[-1] == size else table)[:, :, None]

        y = x.clone()
        y[..., first] = x[..., first] * part(cos, first) - x[..., second] * part(sin, first)
        y[..., second] = x[..., second] * part(cos, second) + x[..., first] * part(sin, second)
        return y

    def prepared(streams, *place):
        y = torch.cat([normalized(x, w, *place) for x, w in streams if x is not None], 1)
        y = y if rotation == "none" else rotated(y)
        return y.transpose(1, 2) if output_layout == "bhsd" else y

    return [
        prepared([(q, q_weight), (q2, q2_weight)], query_heads, query_offset),
        prepared([(k, k_weight), (k2, k2_weight)], key_heads, key_offset),
    ]


PACKED = {"input_layout": "packed", "head_size": 8, "query_heads": 2, "key_heads": 1}
HEADS, TABLE = ones(2, 5, 3, 8), ones(1, 5, 8)

PLAIN = {"qk_rope": qk_rope}
CASES = [
    (
        "qk_rope",
        [*[("n", 2, 4, 8)] * 2, *[("n", 5, 4, 8)] * 2, *[(8,)] * 4, *[(1, 7, 8)] * 2],
        {"norm": "head", "output_layout": "bhsd"},
    ),
    (
        "qk_rope",
        [*[("n", 2, 32)] * 2, *[("n", 5, 32)] * 2, *[(16,), (8,)] * 2, *[("n", 7, 2)] * 2],
        {"norm": "all", "rotation": "halves", "rotary_size": 4, "key_offset": 16, **PACKED},
    ),
]
REFUSALS = [
    ("qk_rope", (HEADS, HEADS), "exactly the tensors q, k, cos, sin"),
    ("qk_rope", (HEADS, ones(2, 5, 3, 4), *[None] * 6, TABLE, TABLE), "one head size"),
    ("qk_rope", (HEADS, HEADS, *[None] * 6, ones(1, 4, 8), TABLE), "cos of shape"),
]

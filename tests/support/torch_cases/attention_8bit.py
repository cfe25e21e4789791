import inspect

import torch
from torch.nn import functional

from support.torch_cases import Labels, int_ones, ones
from support.torch_cases.qk_rope import qk_rope

_QK_ARGUMENTS = list(inspect.signature(qk_rope).parameters)[4:-1]


def attention_8bit(q, k, v, mask=None, q2=None, k2=None, v2=None, *rest, **options):
    names = [*_QK_ARGUMENTS, "value_layout", "value_offset", "scale", "value_precision"]
    options |= dict(zip(names, rest, strict=False))
    shared = {name: options[name] for name in _QK_ARGUMENTS if name in options}
    q, k = qk_rope(q, k, q2, k2, **shared, output_layout="bhsd")
    layout, (_, heads, _, size) = options.get("value_layout", "bshd"), k.shape
    v = torch.cat([x for x in (v, v2) if x is not None], 2 if layout == "bhsd" else 1)
    if layout == "packed":
        v = v.narrow(2, options.get("value_offset", 0), heads * size).unflatten(2, (heads, size))
    y = functional.scaled_dot_product_attention(
        q,
        k,
        v if layout == "bhsd" else v.transpose(1, 2),
        None if mask is None else mask[:, None, None] != 0,
        scale=options.get("scale") or None,
        enable_gqa=True,
    )
    return [y.transpose(1, 2).flatten(2)]


HEADS = ones(2, 5, 4, 8)
UNROTATED = (*[None] * 9, "none", 1e-6, "none")

PLAIN = {"attention_8bit": attention_8bit}
CASES = [
    (
        "attention_8bit",
        [("n", 9, 4, 16), ("n", 30, 2, 16), ("n", 2, 30, 16)],
        {"rotation": "none", "value_layout": "bhsd", "value_precision": "fp16"},
    ),
    (
        "attention_8bit",
        [
            *[("n", 4, 192)] * 3,
            Labels(("n", 24), 2),
            *[("n", 20, 192)] * 3,
            *[(16,)] * 4,
            *[(1, 24, 8)] * 2,
        ],
        {"norm": "head", "key_offset": 64, "value_layout": "packed", "value_offset": 128}
        | {
            "input_layout": "packed",
            "head_size": 16,
            "query_heads": 4,
            "key_heads": 4,
            "scale": 0.0625,
        },
    ),
]
REFUSALS = [
    ("attention_8bit", (HEADS, HEADS, HEADS), "exactly the tensors q, k, cos, sin, v"),
    *(
        ("attention_8bit", (*tensors, *UNROTATED), message)
        for *tensors, message in [
            (*[ones(2, 5, 4, 7)] * 3, None, "an even head size"),
            (*[ones(2, 5, 4, 130)] * 3, None, "at most 128"),
            (HEADS, *[ones(1, 5, 4, 8)] * 2, None, "one batch size"),
            (HEADS, *[ones(2, 5, 3, 8)] * 2, None, "a multiple of k's"),
            (HEADS, HEADS, ones(2, 6, 4, 8), None, "v with k's batch"),
            (HEADS, HEADS, HEADS.float(), None, "v in float16"),
            (HEADS, HEADS, HEADS, ones(2, 5), "mask in bool or int32 or int64"),
            (HEADS, HEADS, HEADS, int_ones(2, 5, 5), "mask of shape"),
        ]
    ),
]

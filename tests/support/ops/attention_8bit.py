from support.graphs import model_of
from support.kernels import FP32, normal
from support.op_cases import INT32, OpCases, tensors
from support.ops import qk_rope

PACKED = qk_rope.PACKED | {"value_layout": "packed"}
PLAIN, MASKED = {"rotation": "none"}, {"rotation": "none", "with_mask": 1}
HEADS = (2, 5, 4, 8)


def attention_inputs(shape, dtype, seed=0):
    """V has a mean, which keeps the error of even a few outputs well under the limit."""
    inputs = qk_rope.qk_rope_inputs(shape, dtype, seed)
    tables = [table / 2 for table in inputs[2:]]
    return [*inputs[:2], *tables, (normal(inputs[0].shape, FP32, seed + 1) + 1).astype(dtype)]


def unfused():
    text = """(float16[n,4,s,8] q, float16[n,2,s,8] k, float16[n,2,s,8] v)
        => (float16[n,4,s,8] y) { y = Attention(q, k, v) }"""
    return [model_of(text, 23, ir_version=10)]


CASES = OpCases(
    attributes={"rotation": "halves"},
    make_inputs=attention_inputs,
    required_attributes=lambda rank: PACKED if rank == 3 else {},
    stored_fields={
        **dict(list(qk_rope.CASES.stored_fields.items())[:-2]),
        "value_layout": "packed",
        "value_offset": 16,
        "scale": 0.25,
        "with_mask": 1,
        "value_precision": "fp16",
        "format_version": 1,
    },
    stored_inputs=[
        *qk_rope.CASES.stored_inputs,
        *tensors((2, 5, 32)),
        *tensors((2, 5), dtype=INT32),
    ],
    large=[({}, (512, 256, 1), {0, 1, 4})],
    outputs=[(PLAIN, tensors(HEADS, *[(2, 9, 2, 8)] * 2), *tensors((2, 5, 32)))],
    declined=[[*tensors(HEADS, HEADS, (1, 5, 8), (1, 5, 8)), *tensors(HEADS, dtype=FP32)]],
    refused=[
        (PLAIN, tensors(*[(2, 5, 4, 7)] * 3), "must be even"),
        (PLAIN, tensors(*[(2, 5, 4, 130)] * 3), "at most 128"),
        (PLAIN, tensors(HEADS, *[(1, 5, 4, 8)] * 2), "the same batch"),
        (PLAIN, tensors(HEADS, *[(2, 5, 3, 8)] * 2), "a multiple of K's"),
        (PLAIN, tensors(HEADS, HEADS, (2, 6, 4, 8)), "V must have K's"),
        (MASKED, [*tensors(*[HEADS] * 3), *tensors((2, 4), dtype=INT32)], "the mask must be"),
    ],
    unfused=unfused,
)

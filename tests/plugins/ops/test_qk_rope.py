import itertools

import numpy as np
import pytest

from support.kernels import (
    BF16,
    FP16,
    FP32,
    assert_agrees,
    assert_outputs,
    floats,
    normal,
    run_misaligned,
)

pytestmark = pytest.mark.gpu

OP = "QKRoPE"
NORMS, ROTATIONS = ("none", "head", "all"), ("none", "interleaved", "halves")


def call(
    dtype,
    batch=2,
    tokens=(5,),
    heads=(5, 2),
    size=32,
    offsets=(0, 0),
    parameters=(None, None),
    table_batch=1,
    paired=False,
    **attributes,
):
    """Returns the attributes and inputs. `parameters` are the types of the weights and tables."""
    attributes = {"norm": "head", "rotation": "interleaved", "streams": len(tokens)} | attributes
    layout, seeds = attributes.get("input_layout", "bshd"), itertools.count()
    inputs = []
    for length, (count, offset) in itertools.product(tokens, zip(heads, offsets, strict=True)):
        shapes = {"bshd": (length, count, size), "bhsd": (count, length, size)}
        shape = shapes.get(layout, (length, 2 * offset + count * size))
        inputs.append(normal((batch, *shape), dtype, next(seeds)))
    if layout == "packed":
        names = "head_size", "query_heads", "key_heads", "query_offset", "key_offset"
        attributes |= dict(zip(names, (size, *heads, *offsets), strict=True))
    for count in heads * len(tokens) * (attributes["norm"] != "none"):
        width = size * (count if attributes["norm"] == "all" else 1)
        inputs.append(normal(width, parameters[0] or dtype, next(seeds)))
    if attributes["rotation"] != "none":
        width = (attributes.get("rotary_size") or size) // (1 + paired)
        inputs += [
            *normal((2, table_batch, sum(tokens), width), parameters[1] or dtype, next(seeds))
        ]
    return attributes, inputs


def check(dtype, **options):
    return assert_agrees(OP, *call(dtype, **options))


@floats
@pytest.mark.parametrize("size", [32, 6])  # in vectors, and not
def test_every_norm_rotation_and_number_of_streams(dtype, size):
    for norm, rotation, tokens in itertools.product(NORMS, ROTATIONS, [(5,), (3, 4)]):
        check(dtype, size=size, norm=norm, rotation=rotation, tokens=tokens, epsilon=0.25)


@pytest.mark.parametrize("offsets", [(8, 24), (3, 0)])
@pytest.mark.parametrize("norm", NORMS[1:])
def test_every_layout(norm, offsets):
    for source, result in itertools.product(["bshd", "bhsd", "packed"], ["bshd", "bhsd"]):
        layouts = {"input_layout": source, "output_layout": result}
        check(BF16, tokens=(3, 4), norm=norm, offsets=offsets, **layouts)


@floats
@pytest.mark.parametrize("rotation", ROTATIONS[1:])
def test_every_kind_of_table_and_weight(dtype, rotation):
    types = [(None, None), (FP32, None), (None, FP32), (FP32, FP32)]
    for (parameters, batch), paired in itertools.product(
        zip(types, [1, 2, 2, 1], strict=True), [False, True]
    ):
        check(dtype, rotation=rotation, parameters=parameters, table_batch=batch, paired=paired)


@pytest.mark.parametrize("dtype", [FP32, FP16], ids=str)
@pytest.mark.parametrize("rotation", ROTATIONS[1:])
def test_partial_rotations(dtype, rotation):
    for rotated, paired in itertools.product([2, 8, 16, 24, 48, 64], [False, True]):
        check(dtype, size=64, rotation=rotation, rotary_size=rotated, paired=paired)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("size", [2, 8, 16, 24, 72, 80, 96, 128, 130, 256, 272])
def test_head_sizes_around_each_team_size(dtype, size):
    check(dtype, size=size, norm="head", rotation="halves")
    check(dtype, size=size, norm="all", rotation="interleaved", paired=True)


@pytest.mark.parametrize("size", [1, 7, 33])
def test_odd_head_sizes(size):
    check(FP16, size=size, norm="all", rotation="none")
    check(FP16, size=size + 2, rotation="halves", rotary_size=size + 1)


@pytest.mark.parametrize("heads", [(1, 1), (1, 9), (24, 24), (32, 8), (40, 40), (96, 96), (97, 97)])
def test_as_many_heads_as_a_block_holds_and_more(heads):
    for norm in NORMS[1:]:
        check(BF16, batch=1, tokens=(3,), heads=heads, size=128, norm=norm)


@pytest.mark.parametrize(
    "options",
    [{"batch": 0}, {"tokens": (0,)}, {"tokens": (0, 3)}, {"tokens": (3, 0)}, {"tokens": (0, 0)}],
    ids=str,
)
def test_empty_batches_and_streams(options):
    check(FP16, **options)


def test_more_tokens_than_a_grid_axis_holds():
    check(FP16, batch=1, tokens=(65537,), heads=(1, 1), size=8)


@pytest.mark.parametrize("norm", NORMS[1:])
def test_the_keys_of_a_cross_attention_have_other_tokens(norm):
    attributes, (q, _, *weights) = call(BF16, norm=norm, rotation="none")
    assert_agrees(OP, attributes, [q, normal((1, 9, 2, 32), BF16, 7), *weights])


def test_each_tensor_may_be_misaligned():
    attributes, inputs = call(FP16, tokens=(2, 3))
    for offsets in np.eye(len(inputs) + 2, dtype=int).tolist():
        assert_outputs(run_misaligned(OP, attributes, inputs, offsets), OP, attributes, inputs)


@pytest.mark.parametrize("norm", NORMS[1:])
def test_squares_that_overflow_fp16_and_heads_of_zeros(norm):
    attributes, (q, k, *rest) = call(FP16, norm=norm)
    outputs = assert_agrees(
        OP, attributes, [np.sign(q) * FP16.type(60000), np.zeros_like(k), *rest]
    )
    assert np.isfinite(outputs[0]).all()
    assert not outputs[1].any()

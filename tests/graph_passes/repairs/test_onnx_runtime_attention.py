"""ONNX Runtime's attention and position operators, against its CPU kernels."""

import numpy as np
import pytest

from support.graphs import run
from support.onnx_runtime_ops import (
    assert_close,
    assert_matches_kernel,
    int32,
    normal,
    one_node,
    reason_for_declining,
    run_repaired,
)

LOWEST = float(np.finfo(np.float32).min)
MASKS = {
    "none": None,
    "lengths": (int32([5, 2]), "B"),
    "lengths of unknown count": (int32([5, 2]), "M"),
    "ends and starts": (int32([5, 4, 0, 1]), "M"),
    "keys": (int32([[1, 1, 1, 0, 0], [1, 0, 2, 1, 1]]), "BT"),
    "left padding": (int32([[0, 0, 0, 1, 1], [0, 0, 0, 0, 0]]), "BT"),
    "pairs": (int32(normal(2, 3, 5) > -0.5), "BST"),
}
# Adding the default filter value of -10000 leaves a score three decimals.
ROUNDED = 3e-3


def tokens(length, width, axes="BS.", dtype=np.float32, seed=0):
    return np.random.default_rng(seed).normal(size=(2, length, width)).astype(dtype), axes


def projection(width=48, dtype=np.float32):
    return [normal(16, width, dtype=dtype) / 4, normal(width, dtype=dtype)]


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("filter_value", [-10000.0, -2.0, LOWEST])
def test_attention_with_a_past(mask, unidirectional, filter_value):
    past, bias = (normal(2, 2, 4, 2, 4), ".B.P."), (normal(1, 4, 3, 5), "..ST")
    inputs = [tokens(3, 16), *projection(), MASKS[mask], past]
    attrs = {"num_heads": 4, "unidirectional": unidirectional, "mask_filter_value": filter_value}
    assert_matches_kernel(*one_node("Attention", inputs, "yp", opset=11, **attrs), ROUNDED)
    inputs = [tokens(5, 16), *projection(), MASKS[mask], None, (normal(1, 4, 5, 5), bias[1])]
    if mask != "pairs":
        assert_matches_kernel(*one_node("Attention", inputs, **attrs), ROUNDED)


@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_with_wider_values_and_a_scale(dynamic):
    inputs = [tokens(5, 16), *projection(40), (int32([[0], [1]]), "B.")]
    attrs = {"num_heads": 2, "qkv_hidden_sizes": [8, 8, 24], "scale": 0.7}
    assert_matches_kernel(*one_node("Attention", inputs, dynamic=dynamic, **attrs))


@pytest.mark.parametrize("mask", ["keys", "left padding"])
def test_fp16_attention_with_a_filter_value_beyond_fp16(mask):
    inputs = [tokens(5, 16, dtype=np.float16), *projection(dtype=np.float16), MASKS[mask]]
    assert_matches_kernel(*one_node("Attention", inputs, num_heads=4, mask_filter_value=LOWEST))


def test_a_mask_of_the_longest_sequence_is_cut_to_size():
    whole, past = int32(normal(2, 1, 8, 8) > -1), normal(2, 2, 4, 2, 4)
    four, three = (
        one_node("Attention", [tokens(3, 16), *projection(), mask, past], "yp", num_heads=4)
        for mask in (whole, whole[:, 0, 2:5, :5])
    )
    assert_close(run_repaired(*four), run(*three))


@pytest.mark.parametrize("mask", ["none", "lengths", "keys", "left padding", "pairs"])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention_with_a_past(mask, unidirectional):
    qkv = [tokens(3, 16, seed=seed) for seed in range(3)]
    pasts = [(normal(2, 4, 2, 4) * sign, "B.P.") for sign in (1, -2)]
    inputs = [*qkv, normal(48), MASKS[mask], (normal(2, 1, 3, 5), "B.ST"), *pasts]
    attrs = {"num_heads": 4, "unidirectional": unidirectional}
    assert_matches_kernel(*one_node("MultiHeadAttention", inputs, "ykv", **attrs), ROUNDED)


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_cross_attention(queries, unidirectional):
    inputs = [tokens(queries, 16), tokens(5, 16, "BT.", seed=1), tokens(5, 8, "BT."), normal(40)]
    attrs = {"num_heads": 2, "scale": 1.0, "unidirectional": unidirectional}
    assert_matches_kernel(*one_node("MultiHeadAttention", inputs, opset=12, **attrs))


def test_keys_and_values_from_a_cache_get_no_bias():
    cached = [(normal(2, 4, 5, 4) * sign, "B.T.") for sign in (1, -2)]
    inputs = [tokens(3, 16), *cached, normal(48), MASKS["keys"]]
    assert_matches_kernel(*one_node("MultiHeadAttention", inputs, num_heads=4))


def test_heads_whose_size_is_dynamic():
    inputs = [tokens(3, 16, "BSC", seed=seed) for seed in range(3)]
    assert_matches_kernel(*one_node("MultiHeadAttention", inputs, num_heads=4))


@pytest.mark.parametrize("packed", [2, 3])
def test_packed_inputs_give_what_separate_ones_do(packed):
    qkv = [tokens(3, 16, seed=seed)[0] for seed in range(3)]
    joined = np.stack([x.reshape(2, 3, 4, 4) for x in qkv[-packed:]], axis=3)
    ours = one_node("MultiHeadAttention", [*qkv[:-packed], (joined, "BS...")], num_heads=4)
    assert_close(run_repaired(*ours), run(*one_node("MultiHeadAttention", qkv, num_heads=4)))


# Each is: new tokens, slots in the past, the sequences' lengths with the new tokens.
STEPS = {
    "prompt": (4, 0, [4, 4]),
    "padded prompt": (4, 0, [4, 2]),
    "prompt into a long cache": (4, 9, [3, 4]),
    "token": (1, 5, [6, 3]),
    "token into a long cache": (1, 9, [6, 3]),
    "second prompt": (3, 4, [7]),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"packed": 1, "do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1, "scale": 0.5, "position_ids": 1},
        {"local_window_size": 2},
        {"softcap": 1.5, "bias": 1},
    ],
    ids=str,
)
def test_group_query_attention(step, options):
    (new, slots, lengths), attrs = STEPS[step], dict(options)
    batch, total = len(lengths), max(lengths)
    qkv = [tokens(new, width, seed=seed)[0][:batch] for seed, width in enumerate((64, 32, 32))]
    qkv = [np.concatenate(qkv, axis=2)] if attrs.pop("packed", 0) else qkv
    inputs = [*((x, "BS.") for x in qkv), None, None][:3]
    inputs += [(normal(batch, 2, slots, 16) * sign, "B.P.") for sign in (1, -2)]
    inputs += [(int32(lengths) - 1, "B"), int32(total)]
    inputs += [f(normal(12, 8)) if "do_rotary" in attrs else None for f in (np.cos, np.sin)]
    positions = np.arange(batch * new).reshape(batch, new)[:, ::-1] + 2
    inputs.append((positions, "BS") if attrs.pop("position_ids", 0) else None)
    inputs.append((normal(batch, 1, new, total), "B.ST") if attrs.pop("bias", 0) else None)
    attrs |= {"num_heads": 4, "kv_num_heads": 2}
    assert_matches_kernel(*one_node("GroupQueryAttention", inputs, "ykv", opset=11, **attrs))


@pytest.mark.parametrize("x", [tokens(3, 16), (normal(2, 2, 3, 8), "B.S.")], ids=["3D", "4D"])
@pytest.mark.parametrize("positions", [np.array([2]), np.array([[4, 0, 1], [2, 3, 5]])], ids=str)
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("rotated", [4, 8])
def test_rotary_embedding(x, positions, interleaved, rotated):
    caches = [f(normal(6, rotated // 2)) for f in (np.cos, np.sin)]
    attrs = {"num_heads": 2, "rotary_embedding_dim": 4} if rotated == 4 else {}
    inputs = [x, positions, *caches]
    assert_matches_kernel(*one_node("RotaryEmbedding", inputs, interleaved=interleaved, **attrs))


# T5's 32 buckets with a max_distance of 128: the distance at which each begins.
ONE_WAY = [*range(17), 19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77, 87, 99, 113]
TWO_WAY = [*range(9), 12, 16, 23, 32, 46, 64, 91]


@pytest.mark.parametrize("is_bidirectional", [0, 1])
def test_relative_position_bias_uses_the_buckets_of_t5(is_bidirectional):
    table, length = normal(32, 3), np.array(140)
    ahead = np.arange(length) - np.arange(length)[:, None]
    if is_bidirectional:
        buckets = np.digitize(abs(ahead), TWO_WAY) - 1 + 16 * (ahead > 0)
    else:
        buckets = np.digitize(np.maximum(-ahead, 0), ONE_WAY) - 1
    inputs = [table.T.reshape(32, 3), length, length]
    attrs = {"max_distance": 128, "is_bidirectional": is_bidirectional}
    got = run_repaired(*one_node("RelativePositionBias", inputs, opset=11, **attrs))
    assert_close(got, [table[buckets].transpose(2, 0, 1)[None]])


QKV = [tokens(3, 16)] * 3


@pytest.mark.parametrize(
    ("op", "inputs", "outputs", "attrs", "words"),
    [
        ("Attention", [QKV[0], *projection()], "y", {"do_rotary": 1}, "do_rotary=1"),
        ("Attention", [QKV[0], *projection(47)], "y", {}, "as wide as Q, K and V"),
        ("Attention", [QKV[0]], "y", {}, "input 1 (weights)"),
        ("MultiHeadAttention", QKV, "y..q", {}, "optional output 'q'"),
        ("MultiHeadAttention", QKV, "y", {"window": 3}, "attribute window"),
        ("MultiHeadAttention", QKV, "y", {"num_heads": 3}, "heads that divides"),
        ("MultiHeadAttention", QKV, "y", {"num_heads": "4"}, "num_heads of type int"),
        ("MultiHeadAttention", [*QKV, *[None] * 5, int32([1])], "y", {}, "optional input 8"),
        ("MultiHeadAttention", [normal(2, 3, 4, 3, 4), None, None, normal(48)], "y", {}, "bias"),
        ("MultiHeadAttention", [*QKV[:2], normal(2, 3, 16, dtype="f2")], "y", {}, "don't fit"),
    ],
)
def test_other_variants_are_declined(op, inputs, outputs, attrs, words):
    model, _ = one_node(op, inputs, outputs, **{"num_heads": 4} | attrs)
    assert words in reason_for_declining(model)

import itertools

import numpy as np
import pytest

from support.attention_models import (
    COMPLEX,
    FLUX,
    HALVES,
    HEADS_FIRST,
    NORM,
    NORM_OF_ALL,
    ROTATIONS,
    SPLIT_HEADS,
    WAN_DYNAMO,
    WAN_SCRIPT,
    attention,
    both,
    chain,
)
from support.graphs import assert_declined, feed_for, fuse_checked, model_of, run, vector
from trt_fuse import build
from trt_fuse.errors import InputError
from trt_fuse.graph_passes import expand
from trt_fuse.graph_passes.io.model_io import save_model
from trt_fuse.plugins.ops.qk_rope.spec import SPEC

SIZES = {"b": 2, "s": 5, "t": 3, "st": 8}
FLAT = "float[b,s,16] xq, float[b,s,16] xk"
TEXT = "float[b,t,16] tq, float[b,t,16] tk"
TABLES = "float[1,s,1,8] cos, float[1,s,1,8] sin"
INPUTS = f"{FLAT}, {TABLES}"
# All that is left of an attention, but for the tables' views.
FUSED = ["QKRoPE", "Transpose", "MatMul", "Softmax"]
VIEWS = {"Constant", "Squeeze"}


def fused(model, **expected):
    outcome = fuse_checked(model, SIZES)
    assert outcome.codes == []
    assert outcome.attributes.items() >= expected.items()
    return outcome


def assert_reads_in_place(outcome, *sources):
    assert outcome.plugin.input[: len(sources)] == list(sources)
    assert outcome.ops[-4:] == FUSED


def joined(axis=1, result="{}"):
    return " ".join(f"{result.format(s)} = Concat<axis={axis}>(text{s}, image{s})" for s in "qk")


def streams(*steps):
    return both(*steps, source="t{}", result="text{}"), both(*steps, result="image{}")


@pytest.mark.parametrize("spelling", ROTATIONS)
@pytest.mark.parametrize("is_static", [False, True])
def test_every_spelling_of_the_rotation(spelling, is_static):
    inputs = INPUTS.replace("b,", "2,").replace(",s,", ",5,") if is_static else INPUTS
    model = attention(inputs, both(SPLIT_HEADS, NORM, ROTATIONS[spelling], HEADS_FIRST))
    rotation = "halves" if spelling == "halves" else "interleaved"
    outcome = fused(model, norm="head", rotation=rotation, output_layout="bhsd", key_heads=2)
    assert_reads_in_place(outcome, "xq", "xk")


def test_two_streams_joined_before_the_rotation():
    inputs = f"{FLAT}, {TEXT}, {TABLES.replace(',s,', ',st,')}"
    rotated = both(FLUX, HEADS_FIRST, source="joint{}")
    model = attention(inputs, *streams(SPLIT_HEADS, NORM), joined(result="joint{}"), rotated)
    outcome = fused(model, streams=2, norm="head")
    assert_reads_in_place(outcome, "tq", "tk", "xq", "xk")
    assert set(outcome.ops[:-4]) == VIEWS


def test_two_streams_rotated_with_their_own_tables():
    text, image = streams(SPLIT_HEADS, NORM, COMPLEX, HEADS_FIRST)
    inputs = f"{INPUTS}, {TEXT}, float[1,t,1,8] table"
    model = attention(inputs, text.replace("cos", "table"), image, joined(2))
    assert_reads_in_place(fused(model, streams=2), "tq", "tk", "xq", "xk")


def test_two_streams_without_a_rotation():
    model = attention(f"{FLAT}, {TEXT}", *streams(SPLIT_HEADS, HEADS_FIRST, NORM), joined(2))
    assert fused(model, streams=2, rotation="none").ops == FUSED


def test_a_stream_that_is_not_rotated_stays_outside():
    text, _ = streams(SPLIT_HEADS, NORM, HEADS_FIRST)
    _, image = streams(SPLIT_HEADS, NORM, FLUX, HEADS_FIRST)
    outcome = fused(attention(f"{INPUTS}, {TEXT}", text, image, joined(2)), streams=1)
    assert outcome.plugin.input[:2] == ["xq", "xk"]


def test_three_streams_get_a_site_each():
    sides = [both(SPLIT_HEADS, NORM, FLUX, HEADS_FIRST, result=f"{n}{{}}") for n in "abc"]
    concats = [f"{s} = Concat<axis=2>(a{s}, b{s}, c{s})" for s in "qk"]
    outcome = fuse_checked(attention(INPUTS, *sides, *concats), SIZES)
    assert (len(outcome.plugins), outcome.codes) == (3, [])


def test_a_norm_of_all_heads_whose_reshapes_were_merged():
    rotation = WAN_DYNAMO.replace("[0,0,0,-1,2]", "[0,0,2,4,2]").replace(
        "$shape = Shape($x)", "$outer = Shape<end=3>($pairs) $shape = Concat<axis=0>($outer, [8])"
    )
    model = attention(INPUTS, both(NORM_OF_ALL, rotation, HEADS_FIRST))
    assert_reads_in_place(fused(model, norm="all"), "xq", "xk")


def test_a_cross_attention_has_norms_alone():
    steps = NORM_OF_ALL, SPLIT_HEADS, HEADS_FIRST
    model = attention(f"{FLAT}, {TEXT}", chain("xq", "q", *steps), chain("tk", "k", *steps))
    assert fused(model, norm="all", rotation="none").ops == FUSED


def test_grouped_heads_and_a_cache_that_is_an_output():
    inputs = "float[b,s,16] xq, float[b,s,8] xk, float[b,1,t,8] past"
    model = attention(
        f"{inputs}, float[b,1,s,8] cos, float[b,1,s,8] sin",
        chain("xq", "q", SPLIT_HEADS, HEADS_FIRST, HALVES),
        chain("xk", "new", SPLIT_HEADS, HEADS_FIRST, HALVES),
        "present = Concat<axis=2>(past, new) k = Expand(present, [1,2,1,1])",
        outputs="float[?,?,?,?] y, float[?,?,?,?] present",
    )
    outcome = fused(model, query_heads=2, key_heads=1, streams=1, output_layout="bhsd")
    assert outcome.plugin.output == ["q", "new"]


def test_part_of_each_head():
    partial = f"""
        $front = Slice($x, [0], [8], [3])
        $back = Slice($x, [8], [12], [3])
        {HALVES.replace("$x", "$front").replace("$y", "$rotated")}
        $y = Concat<axis=3>($rotated, $back)
    """
    inputs = f"float[b,s,2,12] xq, float[b,s,2,12] xk, {TABLES}"
    outcome = fused(attention(inputs, both(partial, HEADS_FIRST)), rotary_size=8)
    assert_reads_in_place(outcome, "xq", "xk")


@pytest.mark.parametrize(
    ("cut", "offsets"),
    [
        (f"v, xk, xq = Split<axis=2>(x, [16,16,16]) {both(SPLIT_HEADS, result='h{}')}", (32, 16)),
        ("r = Reshape(x, [0,0,6,8]) hq, v, hk = Split<axis=2>(r, [2,2,2])", (0, 32)),
        (
            """r = Reshape(x, [0,0,3,2,8]) p = Transpose<perm=[2,0,1,3,4]>(r)
            hq = Gather(p, index0) hk = Gather(p, index1)""",
            (0, 16),
        ),
        # Each head has its own Q, K and V, so that the heads of Q don't lie side by side.
        ("r = Reshape(x, [0,0,2,24]) hq, hk, v = Split<axis=3>(r, [8,8,8])", None),
    ],
)
def test_one_product_for_q_k_and_v(cut, offsets):
    model = attention(
        f"float[b,s,48] x, {TABLES}", cut, both(NORM, FLUX, HEADS_FIRST, source="h{}")
    )
    if offsets:
        outcome = fused(model, query_offset=offsets[0], key_offset=offsets[1])
        assert_reads_in_place(outcome, "x", "x")
    else:
        assert_reads_in_place(fused(model, input_layout="bshd"), "hq", "hk")


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("has_positions", [False, True])
@pytest.mark.parametrize(("interleaved", "rotated"), [(0, 0), (1, 4)])
def test_onnx_s_rotary_embedding(is_flat, has_positions, interleaved, rotated):
    table = f"float[{'9' if has_positions else 'b,s'},{(rotated or 8) // 2}]"
    attributes = f"interleaved={interleaved}, rotary_embedding_dim={rotated}, num_heads=2"
    node = f"$y = RotaryEmbedding<{attributes}>($x, cos, sin {', ids' * has_positions})"
    model = attention(
        f"{FLAT}, {table} cos, {table} sin, int64[b,s] ids",
        both(node) if is_flat else both(SPLIT_HEADS, HEADS_FIRST, node),
        ending=f"y = Attention{'<q_num_heads=2, kv_num_heads=2>' * is_flat}(q, k, k)",
        outputs=f"float[?,?,?{',?' * (not is_flat)}] y",
        opset=23,
    )
    outcome = fused(model, rotary_size=rotated, rotation=["halves", "interleaved"][interleaved])
    assert outcome.plugin.input[:2] == ["xq", "xk"]
    assert not {"RotaryEmbedding", "Transpose"} & set(outcome.ops)


def test_fp16_heads_that_are_rotated_in_fp32():
    widen, narrow = "$y = Cast<to=1>($x)", "$y = Cast<to=10>($x)"
    model = attention(
        f"{FLAT.replace('float', 'float16')}, {TABLES}",
        both(SPLIT_HEADS, widen, NORM, narrow, widen, FLUX, narrow, HEADS_FIRST),
        outputs="float16[?,2,?,8] q, float16[?,2,?,8] k",
        ending="",
    )
    assert set(fused(model, norm="head", output_layout="bhsd").ops) == {*VIEWS, "QKRoPE"}


def test_a_norm_that_another_node_reads_stays_outside():
    model = attention(
        INPUTS,
        both(SPLIT_HEADS, NORM, FLUX, HEADS_FIRST),
        outputs="float[?,?,?,?] y, float[?,?,?,?] k_2",
    )
    assert_reads_in_place(fused(model, norm="none", input_layout="bshd"), "q_2", "k_2")


def test_shapes_of_absorbed_tensors_come_from_the_inputs():
    model = attention(
        f"{FLAT}, {TEXT}",
        *streams(SPLIT_HEADS, NORM),
        joined(result="joint{}"),
        both(HEADS_FIRST, source="joint{}"),
        "whole = Shape(jointq) part = Shape<start=1>(textk) count = Size(imageq)",
        outputs="float[?,?,?,?] y, int64[4] whole, int64[3] part, int64 count",
    )
    assert "ReduceMean" not in fused(model, streams=2).ops


ROUNDED_SUM = "$half = Cast<to=10>($own) $wide = Cast<to=1>($half) $y = Add($wide, $other)"


def rotated(q=FLUX, k=FLUX, inputs=INPUTS, **options):
    sides = (chain(f"x{s}", s, SPLIT_HEADS, step, HEADS_FIRST) for s, step in (("q", q), ("k", k)))
    return attention(inputs, *sides, **options)


@pytest.mark.parametrize(
    ("model", "code", "words"),
    [
        (rotated(k=HALVES), "operand", "but K has 8 of 8 channels rotated (halves)"),
        (rotated(k=FLUX.replace("cos", "sin")), "operand", "different tables"),
        (rotated(k=FLUX.replace("Add", "Sub")), "operand", "different tables"),
        (rotated(k="$y = Relu($x)"), "operand", "it rotates one tensor"),
        (rotated(inputs=INPUTS.replace("s,1,8", "s,2,8")), "operand", "for all heads"),
        (rotated(inputs=INPUTS.replace("s,1,8", "1,1,8")), "operand", "one row a token"),
        (rotated(inputs=INPUTS.replace("[1,s,1,8] cos", "[b,s,1,8] cos")), "operand", "batch axis"),
        (rotated(k=FLUX.replace("$y = Add($own, $other)", ROUNDED_SUM)), "dtype", "rounds"),
        (rotated(NORM, NORM.replace("eps", "half")), "operand", "with epsilon 0.5"),
        (rotated(outputs="float[?,?,?,?] y, float[?,?,?,?] q_2_own"), "outside_reader", "q_2_own"),
        (
            rotated(inputs=INPUTS.replace("float", "double"), outputs="double[?,?,?,?] y"),
            "dtype",
            "DOUBLE",
        ),
    ],
)
def test_near_misses(model, code, words):
    assert_declined(model, code, words, SIZES)


@pytest.mark.parametrize(
    "step",
    [FLUX, HALVES, "$y = RotaryEmbedding($x, halfcos, halfcos)"],
    ids=["flux", "halves", "node"],
)
def test_a_dynamic_head_size_is_the_reason(step):
    inputs = "float[b,s,s,d] xq, float[b,s,s,d] xk, float[b,s,4] halfcos"
    model = attention(f"{inputs}, {TABLES}", both(step), opset=23)
    outcome = fuse_checked(model, SIZES | {"d": 8})
    assert (outcome.plugins, outcome.codes) == ([], ["shape"] * 2)
    assert "no fixed head size" in outcome.report.skipped[0].reason


def test_a_key_that_is_computed_from_the_rotated_query():
    q = chain("xq", "r", SPLIT_HEADS, FLUX)
    k = chain("r", "k", "$y = Relu($x)", FLUX, HEADS_FIRST)
    assert_declined(attention(INPUTS, q, chain("r", "q", HEADS_FIRST), k), "cycle", "'r'", SIZES)


@pytest.mark.parametrize(
    "step",
    [
        FLUX.replace("Unsqueeze($a,", "Unsqueeze($b,"),
        FLUX.replace("Concat<axis=-1>", "Concat<axis=-2>"),
        FLUX.replace("Neg", "Abs"),
        HALVES.replace("Slice($x, [0], [4], [3])", "Slice($x, [0,-1], [4,-99], [3,1], [1,-1])"),
        WAN_DYNAMO.replace("odd_rows", "even_rows"),
        WAN_DYNAMO.replace("ScatterND($half", 'ScatterND<reduction="mul">($half'),
        WAN_SCRIPT.replace("Reshape([0,1]", "Reshape([1,0]"),
        WAN_SCRIPT.replace("Reshape($positions,", "Reshape($backwards,").replace(
            "$axis0 =", "$backwards = Neg($positions) $axis0 ="
        ),
    ],
)
def test_what_only_resembles_a_rotation_is_left(step):
    model = rotated(step, step)
    assert fuse_checked(model, SIZES).fused.proto == model.proto


def node_alone(shapes, opset=17, **attributes):
    every = SPEC.defaults | attributes | {"plugin_namespace": "trt_fuse", "plugin_version": "1"}
    spelled = ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in every.items())
    names = [f"x{index}" for index in range(len(shapes))]
    inputs = ", ".join(f"float[{shape}] {name}" for shape, name in zip(shapes, names, strict=True))
    node = f"q, k = trt_fuse.QKRoPE<{spelled}>({', '.join(names)})"
    return model_of(f"({inputs}) => (float[?,?,?,?] q, float[?,?,?,?] k) {{ {node} }}", opset)


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("layout", ["bshd", "bhsd", "packed"])
def test_the_definition_agrees_with_float64(opset, layout):
    shape = {"bshd": "b,{0},{1},8", "bhsd": "b,{1},{0},8", "packed": "b,{0},40"}[layout]
    heads = [shape.format(*pair) for pair in itertools.product("ts", (3, 1))]
    for weights, tables, attributes in [
        (["8"] * 4, ["1,st,8"] * 2, {"norm": "head", "output_layout": "bhsd"}),
        (["24", "8"] * 2, ["b,st,2"] * 2, {"norm": "all", "rotation": "halves", "rotary_size": 4}),
        ([], ["b,st,w"] * 2, {"rotary_size": 6}),
    ]:
        attributes |= {"streams": 2, "epsilon": 0.25, "input_layout": layout, "head_size": 8}
        attributes |= {"query_heads": 3, "key_heads": 1, "query_offset": 2, "key_offset": 30}
        model = node_alone([*heads, *weights, *tables], opset, **attributes)
        feed = feed_for(model, SIZES)
        expected = SPEC.evaluate(attributes, list(feed.values()))
        for actual, wanted in zip(run(expand(model), feed), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("shapes", "attributes", "words"),
    [
        (["b,s,2,8"] * 2, {}, "4 inputs"),
        (["b,s,2,8", "b,s,2,4"], {"rotation": "none"}, "one fixed head size"),
        (["b,s,2,8"] * 2 + ["1,s,3"] * 2, {}, "cos and sin of shape"),
        (["b,s,2,8"] * 2 + ["8"] * 2, {"rotation": "none", "norm": "all"}, "a norm weight"),
        (["b,s,16"] * 2, {"rotation": "none", "input_layout": "packed"}, "head_size"),
    ],
)
def test_an_invalid_node_is_refused(shapes, attributes, words):
    with pytest.raises(InputError, match=words):
        expand(node_alone(shapes, **attributes))


@pytest.mark.slow
@pytest.mark.rtx
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_converted_model_builds(precision, tmp_path):
    inputs = "float[2,5,16] x, float[1,5,1,8] cos, float[1,5,1,8] sin"
    steps = both(SPLIT_HEADS, NORM, WAN_DYNAMO, HEADS_FIRST)
    weights = {"wq": vector(16, 16) - 1, "wk": vector(16, 16, seed=2) - 1}
    model = attention(inputs, "xq = MatMul(x, wq) xk = MatMul(x, wk)", steps, **weights)
    save_model(model, tmp_path / "model.onnx")
    result = build(tmp_path / "model.onnx", tmp_path / "plan", backend="rtx", precision=precision)
    assert [site.fusion for site in result.report.fused] == ["qk_rope"]

import numpy as np
import pytest

from support.attention_models import (
    FLUX,
    HALVES,
    HEADS_FIRST,
    NORM,
    SPLIT_HEADS,
    attention,
    both,
    chain,
)
from support.graphs import fuse_checked, vector
from trt_fuse import build
from trt_fuse.graph_passes import fuse
from trt_fuse.graph_passes.io.model_io import save_model

SIZES = {"b": 2, "s": 5, "t": 4, "st": 9}
FUSIONS = ["attention_8bit", "qk_rope"]
FLAT = "float[b,s,16] xq, float[b,s,16] xk, float[b,s,16] xv"
TEXT = FLAT.replace(",s,", ",t,").replace(" x", " t")
KEEP = np.array([[1, 0, 1, 1, 0], [0, 1, 1, 1, 1]])
CONSTANTS = {"low": np.float32(-1e4), "lowest": np.float32(-np.inf), "w": vector(16, 16) / 16}

SCORES = "keys = Transpose<perm=[0,1,3,2]>(k) scores = MatMul(q, keys)"
WEIGHTED = "p = Softmax(scores) mixed = MatMul(p, v)"
JOINED = "tokens = Transpose<perm=[0,2,1,3]>(mixed) y = Reshape(tokens, [0,0,-1])"
PLAIN = f"{SCORES} {WEIGHTED} {JOINED}"
NODE = f"mixed = Attention(q, k, v) {JOINED}"
STACKED = """
    $shape = Shape<start=2>($x)
    $stack = Concat<axis=0>([-1], $shape)
    $y = Reshape($x, $stack)
"""
UNSTACKED = """
    shape = Shape<start=1>(stacked)
    split = Concat<axis=0>([-1,2], shape)
    mixed = Reshape(stacked, split)
"""


def each(*steps, source="x{}", result="{}", sides="qkv"):
    return "".join(f"\n{chain(source.format(s), result.format(s), *steps)}\n" for s in sides)


HEADS = each(SPLIT_HEADS, HEADS_FIRST)


def model(ending=PLAIN, heads=HEADS, inputs=FLAT, outputs="float[?,?,?] y", **constants):
    opset = 23 if "Attention" in ending else 17
    given = CONSTANTS | constants
    return attention(inputs, heads, outputs=outputs, opset=opset, ending=ending, **given)


def masked(text, declared="bool[b,s] keep", ending=PLAIN):
    """`text` makes `masked` of `scores` and `row`, which is `keep` as (batch, 1, 1, keys)."""
    steps = f"row = Unsqueeze(keep, [1,2]) {text} p = Softmax(masked)"
    return model(ending.replace("p = Softmax(scores)", steps), inputs=f"{FLAT}, {declared}")


def fused(original, **expected):
    outcome = fuse_checked(original, SIZES, fusions=FUSIONS, keep=KEEP)
    assert (outcome.codes, outcome.plugin.op_type) == ([], "Attention8Bit")
    assert outcome.attributes.items() >= expected.items()
    return outcome


def assert_alone(outcome, *sources):
    assert outcome.ops == ["Attention8Bit"]
    assert outcome.plugin.input == list(sources or ("xq", "xk", "xv"))


def assert_declined(original, words):
    result, report = fuse(original, FUSIONS)
    assert result.proto == original.proto
    assert [words in site.reason for site in report.skipped] == [True], report.skipped


@pytest.mark.parametrize(
    ("scores", "scale"),
    [
        (SCORES, 1),
        (SCORES.replace("scores =", "raw =") + " scores = Div(raw, two)", 0.5),
        (
            """keys = Transpose<perm=[0,1,3,2]>(k) shape = Shape<start=3>(q)
            size = Cast<to=1>(shape) root = Sqrt(size) inverse = Div(one, root)
            factor = Sqrt(inverse) a = Mul(q, factor) b = Mul(factor, keys)
            scores = MatMul(a, b)""",
            8**-0.5,
        ),
        (
            f"""{chain("k", "stack", STACKED)} swapped = Transpose<perm=[0,2,1]>(stack)
            shape = Shape<start=1>(swapped) split = Concat<axis=0>([-1,2], shape)
            keys = Reshape(swapped, split) scores = MatMul(q, keys)""",
            1,
        ),
        ('scores = Einsum<equation="bhid,bhjd->bhij">(q, k)', 1),
    ],
)
def test_every_spelling_of_the_scores(scores, scale):
    outcome = fused(model(f"{scores} {WEIGHTED} {JOINED}"))
    assert outcome.attributes["scale"] == pytest.approx(scale)
    assert_alone(outcome)


@pytest.mark.parametrize(
    "products",
    [
        """keys = Transpose<perm=[0,2,1]>(k) raw = MatMul(q, keys) scaled = Mul(raw, half)
        extent = Shape(raw) empty = ConstantOfShape(extent) nothing = Mul(empty, zero)
        scores = Add(scaled, nothing) p = Softmax(scores) stacked = MatMul(p, v)""",
        """scores = Einsum<equation="b i d, b j d -> b i j">(q, k) p = Softmax(scores)
        stacked = Einsum<equation="b i j, b j d -> b i d">(p, v)""",
    ],
)
def test_heads_stacked_on_the_batch(products):
    heads = each(SPLIT_HEADS, HEADS_FIRST, STACKED)
    assert_alone(fused(model(f"{products} {UNSTACKED} {JOINED}", heads), query_heads=2))


def test_one_head_without_an_axis():
    ending = f"{SCORES.replace('0,1,3,2', '0,2,1')} p = Softmax(scores) y = MatMul(p, v)"
    assert_alone(fused(model(ending, "", FLAT.replace(" x", " ")), head_size=16), *"qkv")


def test_an_attention_node():
    assert_alone(fused(model(NODE.replace("Attention", "Attention<scale=0.25>")), scale=0.25))
    flat = "y = Attention<q_num_heads=4, kv_num_heads=2>(xq, xk, xv)"
    inputs = FLAT.replace("16] xq", "32] xq")
    assert_alone(fused(model(flat, "", inputs), query_heads=4, key_heads=2))


def test_a_result_in_another_layout():
    inputs = "float[b,2,s,8] q, float[b,2,t,8] k, float[b,2,t,8] v"
    original = model(f"{SCORES} {WEIGHTED}", "", inputs, "float[?,?,?,?] mixed")
    assert fused(original, input_layout="bhsd").plugin.input == [*"qkv"]


@pytest.mark.parametrize(
    "cut",
    [
        "q = Gather(stack, index0) k = Gather(stack, index1) v = Gather(stack, index2)",
        "aq, ak, av = Split(stack)" + each("$y = Squeeze($x, [0])", source="a{}"),
    ],
)
def test_one_projection_is_read_in_place(cut):
    heads = f"parts = Reshape(x, [0,0,3,2,8]) stack = Transpose<perm=[2,0,3,1,4]>(parts) {cut}"
    original = model(heads=heads, inputs="float[b,s,48] x", index2=np.int64(2))
    assert_alone(fused(original, key_offset=16, value_offset=32), *"xxx")


def grouped(axis, op="Expand"):
    sizes = "[1,2,1,1,1]" if axis == 1 else "[1,1,2,1,1]"
    repeat = f"$u = Unsqueeze($x, [{axis}]) $e = {op}($u, {sizes}) $y = Reshape($e, [0,4,-1,8])"
    heads = each(SPLIT_HEADS, HEADS_FIRST, sides="q") + each(
        SPLIT_HEADS, HEADS_FIRST, repeat, sides="kv"
    )
    return model(heads=heads, inputs=FLAT.replace("16] xq", "32] xq"))


@pytest.mark.parametrize("op", ["Expand", "Tile"])
def test_grouped_heads_are_not_repeated(op):
    assert_alone(fused(grouped(2, op), query_heads=4, key_heads=2))


def test_heads_that_repeat_in_another_order_stay_repeated():
    assert fused(grouped(1), input_layout="bhsd").ops.count("Expand") == 2


def test_two_streams_with_their_norms_and_rotation():
    heads = [
        both(SPLIT_HEADS, NORM, source=f"{x}{{}}", result=f"{x}{x}{{}}")
        + chain(f"{x}v", f"{x}{x}v", SPLIT_HEADS)
        for x in "tx"
    ]
    heads += [f"joint{s} = Concat<axis=1>(tt{s}, xx{s})" for s in "qkv"]
    heads += [both(FLUX, HEADS_FIRST, source="joint{}"), chain("jointv", "v", HEADS_FIRST)]
    inputs = f"{FLAT}, {TEXT}, float[1,st,1,8] cos, float[1,st,1,8] sin"
    outcome = fused(
        model(PLAIN, "\n".join(heads), inputs), streams=2, norm="head", rotation="interleaved"
    )
    assert outcome.plugin.input[:4] + outcome.plugin.input[-2:] == [
        "tq",
        "tk",
        "xq",
        "xk",
        "tv",
        "xv",
    ]
    assert set(outcome.ops) == {"Attention8Bit", "Constant", "Squeeze"}


def test_a_norm_of_v_stays_outside():
    outcome = fused(model(heads=each(SPLIT_HEADS, NORM, HEADS_FIRST)), value_layout="bshd")
    assert outcome.ops.count("ReduceMean") == 1


def test_a_declined_site_is_left_to_qk_rope():
    heads = both(SPLIT_HEADS, HALVES, HEADS_FIRST) + each(SPLIT_HEADS, HEADS_FIRST, sides="v")
    inputs = f"{FLAT}, float[1,s,1,8] cos, float[1,s,1,8] sin"
    original = model(PLAIN, heads, inputs, "float[?,?,?] y, float[?,?,?,?] p")
    outcome = fuse_checked(original, SIZES, fusions=FUSIONS)
    assert (outcome.plugin.op_type, outcome.codes) == ("QKRoPE", ["outside_reader"])


GUARDED = PLAIN.replace(
    "mixed = MatMul(p,", "nan = IsNaN(p) safe = Where(nan, zero, p) mixed = MatMul(safe,"
)
INVERTED = "number = Cast<to=1>(row) drop = Sub(one, number)"
KEY_MASKS = {
    "added": masked("bias = Where(row, zero, lowest) masked = Add(scores, bias)", ending=GUARDED),
    "chosen": masked("masked = Where(row, scores, lowest)"),
    "filled": masked("drop = Not(row) masked = Where(drop, low, scores)"),
    "arithmetic": masked(f"{INVERTED} bias = Mul(drop, low) masked = Add(bias, scores)"),
    "expanded integers": masked(
        f"""{INVERTED} extent = Shape(scores) full = Expand(drop, extent) is_set = Cast<to=9>(full)
        bias = Where(is_set, lowest, full) masked = Add(scores, bias)""",
        "int64[b,s] keep",
    ),
}


@pytest.mark.parametrize("name", KEY_MASKS)
def test_key_masks(name):
    assert not {"Softmax", "MatMul", "IsNaN"} & set(fused(KEY_MASKS[name], with_mask=1).ops)


def test_the_key_mask_of_a_node():
    # ONNX Runtime wants a row for each query.
    full = "extent = Shape<start=1, end=2>(xq) square = Concat<axis=0>(extent, extent)"
    rows = f"row = Unsqueeze(keep, [1,2]) {full} rows = Expand(row, square)"
    fused(
        model(f"{rows} {NODE.replace('v)', 'v, rows)')}", inputs=f"{FLAT}, bool[b,s] keep"),
        with_mask=1,
    )


def prompted(keys):
    heads = "pq = MatMul(xq, w) pk = MatMul(tk, w) pv = MatMul(tk, w)"
    heads += each(SPLIT_HEADS, HEADS_FIRST, source="p{}")
    return model(heads=heads, inputs=f"float[b,s,16] xq, float[b,{keys},16] tk")


def test_cross_attention_to_many_keys_is_taken():
    fused(prompted(1024))


def test_keys_that_are_pooled_from_the_queries_are_no_prompt():
    pooled = "pq = MatMul(xq, w) pk = Slice(pq, [0], [99], [1], [2]) pv = Neg(pk) "
    fused(
        model(
            heads=pooled + each(SPLIT_HEADS, HEADS_FIRST, source="p{}"), inputs="float[b,s,16] xq"
        )
    )


def changed(old, new, ending=PLAIN):
    return model(ending.replace(old, new))


def sized(size):
    return model(heads="", inputs=", ".join(f"float[b,2,s,{size}] {x}" for x in "qkv"))


NEAR_MISSES = [
    (prompted("t"), "cross attention to a prompt"),
    (prompted(1023), "it has 1023 keys"),
    (sized(7), "head size is 7"),
    (sized(130), "head size is 130"),
    (sized("d"), "no fixed number and size"),
    (changed("Softmax", "Softmax<axis=2>"), "isn't over the keys"),
    (changed("p = Softmax(scores)", "c = Tanh(scores) p = Softmax(c)"), "does more to its scores"),
    (changed("p = Softmax(scores)", "c = Mul(scores, low) p = Softmax(c)"), "not a positive"),
    (changed("(nan, zero, p)", "(nan, one, p)", GUARDED), "does more to its scores"),
    (
        changed("mixed = MatMul(p, v)", 'mixed = Einsum<equation="bhji,bhjd->bhid">(p, v)'),
        "doesn't sum",
    ),
    (changed("Attention", "Attention<is_causal=1>", NODE), "a causal mask"),
    (changed("Attention", "Attention<softcap=2.0>", NODE), "a softcap"),
    (model(inputs=FLAT.replace("b,s,16] xk", "1,s,16] xk")), "broadcasts an operand"),
    (masked("masked = Where(keep, scores, lowest)", "bool[s,s] keep"), "causal or full"),
    (masked("masked = Where(keep, scores, lowest)", "bool[2,1,s] keep"), "causal or full"),
    (masked("masked = Where(row, scores, zero)"), "more than drop keys"),
    (masked("masked = Add(scores, row)", "float[b,s] keep"), "more than drop keys"),
    (masked("bias = Where(row, zero, two) masked = Add(scores, bias)"), "more than drop keys"),
    (masked("c = Where(row, scores, low) masked = Mul(c, eps)"), "more than drop keys"),
    (
        masked(f"{INVERTED} bias = Mul(drop, low) masked = Add(bias, scores)", "int64[b,s] keep"),
        "more than drop keys",
    ),
]


@pytest.mark.parametrize(
    ("original", "words"), NEAR_MISSES, ids=[words for _, words in NEAR_MISSES]
)
def test_near_misses(original, words):
    assert_declined(original, words)


@pytest.mark.slow
@pytest.mark.rtx
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_converted_model_builds(precision, tmp_path):
    projected = " ".join(f"x{side} = MatMul(x, w)" for side in "qkv")
    steps = (
        "row = Unsqueeze(keep, [1,2]) bias = Where(row, zero, lowest) masked = Add(scores, bias)"
    )
    ending = GUARDED.replace("p = Softmax(scores)", f"{steps} p = Softmax(masked)")
    original = model(ending, projected + HEADS, "float[2,1024,16] x, bool[2,1024] keep")
    save_model(original, source := tmp_path / "model.onnx")
    options = {"backend": "rtx", "precision": precision, "fusions": "all,attention_8bit"}
    result = build(source, tmp_path / "plan", **options)
    assert [site.fusion for site in result.report.fused] == ["attention_8bit"]

"""Small attentions, with Q and K prepared in the spellings that exporters write.

A step is ONNX text from `$x` to `$y`, whose other `$` names are its own. Heads have 8 channels.
"""

import re

import numpy as np

from support.graphs import model_of, vector

_END = 2**63 - 1

SPLIT_HEADS = "$y = Reshape($x, [0,0,-1,8])"
HEADS_FIRST = "$y = Transpose<perm=[0,2,1,3]>($x)"
NORM = """
    $square = Pow($x, two)
    $mean = ReduceMean<axes=[-1]>($square)
    $padded = Add($mean, eps)
    $root = Sqrt($padded)
    $inverse = Reciprocal($root)
    $unit = Mul($x, $inverse)
    $y = Mul($unit, $weight8)
"""
NORM_OF_ALL = NORM.replace("weight8", "weight16")

_PAIRS = """
    $pairs = Reshape($x, [0,0,0,-1,2])
    $a1, $b1 = Split<axis=-1>($pairs, [1,1])
    $a = Squeeze($a1, [-1])
    $b = Squeeze($b1, [-1])
"""
_SUM = """
    $own = Mul($x, cos)
    $other = Mul(sin, $swapped)
    $y = Add($own, $other)
"""
_PRODUCT = """
    $ac = Mul($a, $c)
    $bs = Mul($b, $s)
    $as = Mul($a, $s)
    $bc = Mul($b, $c)
    $real = Sub($ac, $bs)
    $imaginary = Add($as, $bc)
"""
_STRIDED_PRODUCT = f"""
    {_PAIRS}
    $c = Slice(cos, [0], [{_END}], [3], [2])
    $s = Slice(sin, [1], [{_END}], [3], [2])
    {_PRODUCT}
    $shape = Shape($x)
    $zeros = ConstantOfShape($shape)
"""
FLUX = f"""
    {_PAIRS}
    $minus = Neg($b)
    $left = Unsqueeze($minus, [-1])
    $right = Unsqueeze($a, [-1])
    $stacked = Concat<axis=-1>($left, $right)
    $swapped = Reshape($stacked, [0,0,0,8])
    {_SUM}
"""
HALVES = f"""
    $a = Slice($x, [0], [4], [3])
    $b = Slice($x, [4], [{_END}], [3])
    $minus = Neg($b)
    $swapped = Concat<axis=-1>($minus, $a)
    {_SUM}
"""
GATHERED = f"""
    $partners = Gather<axis=3>($x, [1,0,3,2,5,4,7,6])
    $swapped = Mul($partners, signs)
    {_SUM}
"""
COMPLEX = f"""
    $pairs = Reshape($x, [0,0,0,-1,2])
    $a = Slice($pairs, [0], [1], [-1])
    $b = Slice($pairs, [1], [2], [-1])
    $table = Reshape(cos, [0,0,0,4,2])
    $c = Slice($table, [0], [1], [-1])
    $s = Slice($table, [1], [2], [-1])
    {_PRODUCT}
    $stacked = Concat<axis=-1>($real, $imaginary)
    $y = Reshape($stacked, [0,0,0,8])
"""
MATRICES = """
    $pairs = Reshape($x, [0,0,0,4,1,2])
    $a = Gather<axis=5>($pairs, index0)
    $b = Gather<axis=5>($pairs, index1)
    $left = Reshape(cos, [0,0,0,4,2])
    $right = Reshape(sin, [0,0,0,4,2])
    $of_a = Mul($left, $a)
    $of_b = Mul($right, $b)
    $sum = Add($of_a, $of_b)
    $y = Reshape($sum, [0,0,0,8])
"""
WAN_DYNAMO = f"""
    {_STRIDED_PRODUCT}
    $empty = Transpose<perm=[3,1,2,0]>($zeros)
    $evens = Transpose<perm=[3,1,2,0]>($real)
    $odds = Transpose<perm=[3,1,2,0]>($imaginary)
    $half = ScatterND($empty, even_rows, $evens)
    $whole = ScatterND($half, odd_rows, $odds)
    $y = Transpose<perm=[3,1,2,0]>($whole)
"""
WAN_SCRIPT = f"""
    {_STRIDED_PRODUCT}
    $batch = Gather($shape, index0)
    $tokens = Gather($shape, index1)
    $samples = Range(index0, $batch, index1)
    $positions = Range(index0, $tokens, index1)
    $axis0 = Reshape($samples, [-1,1,1,1])
    $axis1 = Reshape($positions, [-1,1,1])
    $axis2 = Reshape([0,1], [-1,1])
    $axis3 = Identity([0,2,4,6])
    $axis4 = Identity([1,3,5,7])
    $extent = Shape($a)
    {" ".join(f"$e{i} = Expand($axis{i}, $extent)" for i in range(5))}
    {" ".join(f"$u{i} = Unsqueeze($e{i}, [-1])" for i in range(5))}
    $evens = Concat<axis=-1>($u0, $u1, $u2, $u3)
    $odds = Concat<axis=-1>($u0, $u1, $u2, $u4)
    $half = ScatterND($zeros, $evens, $real)
    $target = Slice($half, [1], [{_END}], [3], [2])
    $target_shape = Shape($target)
    $updates = Expand($imaginary, $target_shape)
    $y = ScatterND($half, $odds, $updates)
"""
ROTATIONS = {
    "flux": FLUX,
    "halves": HALVES,
    "gathered": GATHERED,
    "complex": COMPLEX,
    "matrices": MATRICES,
    "wan_dynamo": WAN_DYNAMO,
    "wan_script": WAN_SCRIPT,
}
SCORES = "keys = Transpose<perm=[0,1,3,2]>(k) scores = MatMul(q, keys) y = Softmax(scores)"

_CONSTANTS = {
    "index0": np.int64(0),
    "index1": np.int64(1),
    "even_rows": np.arange(0, 8, 2)[:, None],
    "odd_rows": np.arange(1, 8, 2)[:, None],
    "signs": np.float32([-1, 1] * 4),
}


def chain(source, result, *steps):
    """Returns the text that applies the steps in turn."""
    names = [source, *(f"{result}_{index}" for index in range(1, len(steps))), result]
    return "\n".join(
        re.sub(r"\$y\b", y, re.sub(r"\$x\b", x, step)).replace("$", f"{y}_")
        for step, x, y in zip(steps, names, names[1:], strict=False)
    )


def both(*steps, source="x{}", result="{}"):
    """Applies the steps to Q and to K."""
    return "\n".join(chain(source.format(side), result.format(side), *steps) for side in "qk")


def attention(inputs, *parts, outputs="float[?,?,?,?] y", opset=17, ending=SCORES, **constants):
    """`parts` make `q` and `k`. An operand may be a list of integers, or end in `weightN`."""

    def named(match):
        name = "ints_" + match[0][1:-1].replace(",", "_").replace("-", "m")
        constants[name] = np.array(match[0][1:-1].split(","), np.int64)
        return name

    body = re.sub(r"(?<=[( ])\[[-\d,]+\]", named, "\n".join([*parts, ending]))
    for seed, (name, width) in enumerate(re.findall(r"(\w+weight(\d+))", body)):
        constants[name] = vector(int(width), seed=seed)
    text = f"({inputs}) => ({outputs}) {{ {body} }}"
    return model_of(text, opset, ir_version=10, **_CONSTANTS | constants)

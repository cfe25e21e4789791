"""What the passes can prove about dynamic shapes. Each claim is checked against a real run."""

import numpy as np
import pytest

from support.graphs import feed_for, model_of, run, vector
from trt_fuse.graph_passes.view import open_view

# Exporters write x.expand(n, -1, -1, -1) like this.
EXPAND = """n = Shape<end=1>(x) to = Concat<axis=0>(n, last, last, last) k = Shape(to)
    ones = ConstantOfShape<value=int64[1]{1}>(k) minus = Mul(ones, last) e = Equal(to, minus)
    w = Where(e, ones, to) b = Expand(row, w)"""
RANGE = """s = Shape(x) n = Gather(s, third) r = Range({}, n, step) f = Cast<to=1>(r)"""
CASES = {
    "a sum, with a term again": ("a = Add(x, z) b = Mul(z, a)", True),
    "sums in either order": ("a = Add(x, z) b = Sub(z, x)", True),
    "a sum and one term": ("a = Add(x, z) b = Neg(x)", False),
    "a sum and its double": ("a = Add(x, z) b = Resize(a, , doubled)", False),
    "batched products": (
        "t = Transpose<perm=[0,1,3,2]>(x) a = MatMul(z, t) b = MatMul(x, t)",
        False,
    ),
    "expand": (f"a = Mul(x, row) {EXPAND.replace('row', 'x')}", True),
    "expand a row": (f"a = ReduceMean<axes=[2,3]>(x) {EXPAND}", True),
    "range": (f"a = Neg(x) {RANGE.format('origin')} b = Add(x, f)", True),
    "concats in either order": ("a = Concat<axis=0>(x, z) b = Concat<axis=0>(z, x)", True),
    "concats of other terms": ("a = Concat<axis=0>(x, z) b = Concat<axis=0>(x, x)", False),
    "a concat and the sum of its lengths": (
        """a = Concat<axis=0>(x, z) n = Shape<end=1>(x) m = Shape<end=1>(z) k = Add(m, n)
        rest = Shape<start=1>(x) to = Concat<axis=0>(k, rest) b = ConstantOfShape(to)""",
        True,
    ),
    "resize": ("a = Resize(x, , doubled) b = Resize(x, , doubled)", True),
    "padded convolution": ("a = Neg(x) b = Conv<pads=[1,1,1,1]>(x, kernel)", True),
    "same convolution": ('a = Neg(x) b = Conv<auto_pad="SAME_UPPER">(x, kernel)', True),
    "dilated": ("a = Neg(x) b = Conv<pads=[1,1,1,1], dilations=[2,2]>(x, kernel)", False),
    "strided": ("a = Neg(x) b = Conv<pads=[1,1,1,1], strides=[2,2]>(x, kernel)", False),
}


@pytest.mark.parametrize("case", CASES)
def test_two_shapes_are_proven_equal_only_if_they_are(case):
    body, are_equal = CASES[case]
    model = model_of(
        f"(float[N,2,H,W] x, float[M,2,H,W] z) => (float[] a, float[] b) {{ {body} }}",
        row=vector(1, 2, 1, 1),
        kernel=vector(2, 2, 3, 3),
        doubled=np.float32([1, 1, 2, 2]),
        third=3,
        origin=0,
        step=1,
    )
    a, b = run(model, feed_for(model, {"N": 1, "H": 6, "W": 7}))
    values = open_view(model).values
    assert (values["a"].shape == values["b"].shape) == (a.shape == b.shape) == are_equal

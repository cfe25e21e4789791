from support.graphs import model_of
from support.kernels import softmax_inputs
from support.op_cases import INT32, INT64, OpCases, tensors
from trt_fuse.plugins.host import TensorSpec


def unfused():
    return [model_of("(int64[2,3,4] x) => (int64[3,4,2] y) { y = Transpose<perm = [1,2,0]>(x) }")]


CASES = OpCases(
    attributes={"perm": "0,2,3,1"},
    make_inputs=softmax_inputs,
    stored_fields={"perm": "0,2,1", "format_version": 1},
    stored_inputs=tensors((2, 5, 8)),
    large=[
        ({"perm": "0,2,1"}, (128, 1024), {0}),
        ({"perm": "0,2,1"}, (129, 1025), {0}),
        ({"perm": "0,2,1"}, (3, 43696), {0}),
        ({"perm": "0,2,1,3"}, (128, 16, 64), {0}),
    ],
    outputs=[
        ({"perm": "0"}, tensors((4,), dtype=INT32), TensorSpec((4,), INT32)),
        ({"perm": "1,2,0"}, tensors((4, 7, 3), dtype=INT64), TensorSpec((7, 3, 4), INT64)),
    ],
    refused=[
        ({}, tensors((2, 7)), "perm must list 1 to 8 axes"),
        ({"perm": "0,0"}, tensors((2, 7)), "each axis once"),
        ({"perm": "0,2"}, tensors((2, 7)), "'2' is not an integer from 0 to 1"),
        ({"perm": "-1,0"}, tensors((2, 7)), "'-1' is not an integer from 0 to 1"),
        ({"perm": "0,2,1"}, tensors((2, 7)), "one entry for each of the input's axes"),
    ],
    required_attributes=lambda rank: {"perm": ",".join(map(str, range(rank)))},
    unfused=unfused,
)

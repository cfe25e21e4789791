from torch.nn import functional

from support.torch_cases import IMAGE, C, X, ones


def transpose_layernorm(x, gamma, beta, epsilon=1e-5):
    moved = x.movedim(1, -1)
    return functional.layer_norm(moved, gamma.shape, gamma, beta, epsilon), moved


PLAIN = {
    "transpose_layernorm": transpose_layernorm,
    "transpose_layernorm_with_transposed": transpose_layernorm,
}
CASES = [
    ("transpose_layernorm", [IMAGE, (16,), (16,)], {"epsilon": 0.25}),
    ("transpose_layernorm_with_transposed", [("n", 12, 5, 7), (12,), (12,)], {}),
]
REFUSALS = [
    ("transpose_layernorm", (X.double(), C, C), "x in float32 or float16 or bfloat16"),
    ("transpose_layernorm", (ones(2, 8), C, C), "x with 3 to 8 axes"),
    ("transpose_layernorm", (X, ones(3), C), "gamma of one value a channel"),
    ("transpose_layernorm", (X, C, C.float()), "beta in float16"),
    ("transpose_layernorm", (X, C, C, -1.0), "epsilon to be finite and not negative"),
]

from torch.nn import functional

from support.torch_cases import ROWS, X, ones


def add_layernorm(x, residual, gamma, beta, bias=None, epsilon=1e-5):
    total = x + residual + (0 if bias is None else bias)
    return functional.layer_norm(total, gamma.shape, gamma, beta, epsilon), total


PLAIN = {"add_layernorm": add_layernorm, "add_layernorm_with_sum": add_layernorm}
CASES = [
    ("add_layernorm", [ROWS, ROWS, (24,), (24,), (24,)], {}),
    ("add_layernorm_with_sum", [(5, 24), ROWS, (24,), (24,)], {"epsilon": 0.5}),
]
REFUSALS = [("add_layernorm", (X, ones(2, 8, 1), ones(3), ones(3)), "x's last axis")]

from torch.nn import functional

from support.torch_cases import ROWS, X, ones


def add_rmsnorm(x, residual, gamma, epsilon=1e-5):
    return functional.rms_norm(x + residual, gamma.shape, gamma, epsilon), x + residual


PLAIN = {"add_rmsnorm": add_rmsnorm, "add_rmsnorm_with_sum": add_rmsnorm}
CASES = [
    ("add_rmsnorm", [ROWS, (5, 24), (24,)], {}),
    ("add_rmsnorm_with_sum", [ROWS, ROWS, (24,)], {"epsilon": 0.5}),
]
REFUSALS = [
    ("add_rmsnorm", (X, ones(2, 7, 3), ones(3)), "others that broadcast"),
    ("add_rmsnorm", (X, X, ones(8)), "gamma of one value a channel"),
]

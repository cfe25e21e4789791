from support.torch_cases import ROWS, X, ones
from support.torch_cases.matmul import matmul

PLAIN = {"bmm": matmul}
CASES = [("bmm", [ROWS, ("n", 8, 24)], {"transpose_b": True})]
REFUSALS = [("bmm", (X, ones(1, 3, 4)), "b of shape")]

from support.torch_cases import ROWS, X, ones


def matmul(a, b, transpose_b=False):
    return [a @ (b.mT if transpose_b else b)]


PLAIN = {"matmul": matmul}
CASES = [("matmul", [ROWS, (24, 9)], {})]
REFUSALS = [
    ("matmul", (X, ones(3, 4).float()), "b in float16"),
    ("matmul", (X, ones(3, 4), True), r"b of shape \(N,K\)"),
]

from torch.nn import functional

from support.torch_cases import ROWS, X


def geglu(x, approximate="none", gate_first=False):
    value, gate = x.chunk(2, -1)[:: -1 if gate_first else 1]
    return [value * functional.gelu(gate, approximate=approximate)]


PLAIN = {"geglu": geglu}
CASES = [("geglu", [ROWS], {"approximate": "tanh", "gate_first": True})]
REFUSALS = [("geglu", (X,), r"even length. It got x: float16 \[2, 8, 3\]")]

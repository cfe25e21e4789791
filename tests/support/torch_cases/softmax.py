import torch

from support.torch_cases import IMAGE, X


def softmax(x, axis=-1, log=False, scale=1.0):
    return [(torch.log_softmax if log else torch.softmax)(x * scale, axis)]


PLAIN = {"softmax": softmax}
CASES = [("softmax", [IMAGE], {"axis": 1, "log": True, "scale": 0.5})]
REFUSALS = [("softmax", (X, 3), "an axis from -3 to 2")]

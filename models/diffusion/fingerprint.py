"""Tells whether a model still has the weights that an engine was built from."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

# By parameter: its size and its first value. A digest would not survive a load in FP16.
Fingerprint = Mapping[str, Sequence[float]]

_SAMPLES = 48
_ROUNDING = {"torch.bfloat16": 2.0**-7}
_FP16_ROUNDING, _FP16_UNDERFLOW = 2.0**-10, 2.0**-24


def fingerprint_of(model: Any) -> Fingerprint:
    """Samples the weight matrices, including the first, which grows with added tokens."""
    matrices = [(name, p) for name, p in model.named_parameters() if p.ndim > 1]
    sampled = matrices[:: math.ceil(len(matrices) / _SAMPLES)]
    return {name: (p.numel(), _first_value(p)) for name, p in sampled}


def changed_weight(model: Any, fingerprint: Fingerprint) -> str | None:
    """Returns the name of a weight that differs. Skips missing names: libraries rename them."""
    for name, parameter in model.named_parameters():
        if name not in fingerprint or parameter.is_meta:
            continue
        size, first = fingerprint[name]
        rounding = _ROUNDING.get(str(parameter.dtype), _FP16_ROUNDING)
        if size != parameter.numel() or not math.isclose(
            first, _first_value(parameter), rel_tol=rounding, abs_tol=_FP16_UNDERFLOW
        ):
            return str(name)
    return None


def _first_value(parameter: Any) -> float:
    return float(parameter.detach()[(0,) * parameter.ndim])

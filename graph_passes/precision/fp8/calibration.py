"""Measures each layer on sample inputs, and decides from its error whether it runs in FP8."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir.graph import Value
from trt_fuse.graph_passes.precision.convert import Measure
from trt_fuse.graph_passes.precision.formats import NARROW_TYPES
from trt_fuse.graph_passes.precision.fp8.layers import Layer
from trt_fuse.graph_passes.precision.fp8.rounding import activation_scale
from trt_fuse.graph_passes.precision.fp8.trials import with_trials
from trt_fuse.graph_passes.report import Fp8Layer

# Rounding both operands costs any product about 3.7%.
OWN_ERROR_LIMIT = 0.1
NEXT_ERROR_LIMIT = 0.06

_PEAKS = "trt_fuse.activation_peaks"


def calibrate(model: Model, layers: Sequence[Layer], measure: Measure) -> tuple[Fp8Layer, ...]:
    """Returns each layer's errors and, if they are within the limits, its input's scale."""
    observed, trials = with_trials(model, layers)
    cases = measure(observed, [name for trial in trials for name in dataclasses.astuple(trial)])
    noted, peaks = noted_peaks(model.proto), dict[Value, float]()
    for layer, trial in zip(layers, trials, strict=True):  # layers with one input share its Q
        seen = [peaks.get(layer.activation, 0), noted.get(layer.weight.name, 0)]
        peaks[layer.activation] = float(np.max([*seen, *(case[trial.peak] for case in cases)]))
    judged = []
    for layer, trial in zip(layers, trials, strict=True):
        peak, base = peaks[layer.activation], NARROW_TYPES[layer.activation.dtype]
        own = following = scale = None
        if 0 < peak <= base.largest:
            own = _worst_error(case[trial.own_error] for case in cases)
            following = _worst_error(case[trial.next_error] for case in cases)
        if own is not None and own <= OWN_ERROR_LIMIT and (following or 0) <= NEXT_ERROR_LIMIT:
            scale = activation_scale(peak, base)
        names = layer.node.label, layer.node.output.name, layer.weight.name
        judged.append(Fp8Layer(*names, own, following, scale))
    return tuple(judged)


def note_peaks(model: onnx.ModelProto, peaks: Mapping[str, float]) -> None:
    """Stores the largest inputs that layers were seen to get elsewhere, by their weights' names."""
    model.metadata_props.add(key=_PEAKS, value=json.dumps(peaks))


def noted_peaks(model: onnx.ModelProto) -> dict[str, float]:
    text = next((entry.value for entry in model.metadata_props if entry.key == _PEAKS), "{}")
    try:
        return {name: float(peak) for name, peak in json.loads(text).items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"The model's metadata {_PEAKS!r} is damaged. Export it again.") from error


def _worst_error(results: Iterable[NDArray[Any]]) -> float | None:
    """Each set of inputs is judged alone, or many easy ones would hide a hard one."""
    errors = (error for error in map(_relative_error, results) if error is not None)
    return max(errors, default=None)


def _relative_error(result: NDArray[Any]) -> float | None:
    """Returns the root mean square, over rows, of a row's error over its standard deviation.

    A norm of the whole tensor would be that of a few loud tokens, or of an offset that the next
    Softmax or LayerNorm removes.
    """
    rows = result.reshape(-1, 2).astype(float)
    errors, variances = rows[(rows[:, 1] > 0) & np.isfinite(rows).all(1)].T
    return round(math.sqrt((errors / variances).mean()), 4) if errors.size else None

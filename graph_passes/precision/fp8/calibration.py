"""Measures each layer's activations, and decides from its error whether it runs in FP8."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir.graph import Graph
from trt_fuse.graph_passes.precision.convert import Measure
from trt_fuse.graph_passes.precision.formats import NARROW_TYPES, Format, peak_of
from trt_fuse.graph_passes.precision.fp8.layers import Layer
from trt_fuse.graph_passes.precision.fp8.rounding import activation_scale, product_error
from trt_fuse.graph_passes.precision.summaries import with_summaries
from trt_fuse.graph_passes.report import Fp8Layer

# Rounding both operands costs any product about 3.7%. More means that large terms cancel.
ERROR_LIMIT = 0.05


@dataclass(frozen=True)
class Sample:
    """What was seen of an activation: its largest magnitude, and some of its rows in FP32."""

    peak: float
    rows: NDArray[Any]


def measure_layers(model: Model, layers: Sequence[Layer], measure: Measure) -> dict[str, Sample]:
    """Runs the model, and returns a sample of each layer's activation by that tensor's name."""
    widths = {layer.activation.name: layer.input_channels for layer in layers}
    observed, summaries = with_summaries(model, widths, row_lengths=widths)
    cases = measure(observed, list(summaries.values()))
    samples = {}
    for name, summary in summaries.items():
        seen = [case[summary] for case in cases if case[summary].size > 2]  # not empty
        if seen:
            peak = peak_of(np.concatenate([each[:2] for each in seen]))
            rows = np.concatenate([each[2:] for each in seen]).reshape(-1, widths[name])
            samples[name] = Sample(peak, rows)
    return samples


def judge_layers(
    graph: Graph, layers: Sequence[Layer], samples: Mapping[str, Sample]
) -> list[Fp8Layer]:
    """Returns each layer's error and, if that is within the limit, its activation's scale."""
    judged = []
    for layer in layers:
        sample, base = samples.get(layer.activation.name), NARROW_TYPES[layer.activation.dtype]
        error = sample and layer_error(sample, layer.matrix(graph), base)
        is_fit = error is not None and error <= ERROR_LIMIT
        scale = activation_scale(sample.peak, base) if sample and is_fit else None
        node = layer.node
        judged.append(Fp8Layer(node.label, node.output.name, layer.weight.name, error, scale))
    return judged


def layer_error(sample: Sample, matrix: NDArray[Any], base: Format) -> float | None:
    """Returns None if the activation shows no range, being all zero or not finite."""
    if not 0 < sample.peak <= base.largest or not np.isfinite(sample.rows).all():
        return None
    with np.errstate(all="ignore"):
        error = product_error(sample.rows, activation_scale(sample.peak, base), matrix, base)
    return round(error, 4) if math.isfinite(error) else None

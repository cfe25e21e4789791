"""Makes up inputs that suit a model: ids and labels in range, masks, timesteps, probabilities."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from numpy.typing import NDArray

from trt_fuse.builder.checks.input_roles import Role, RoleFinder
from trt_fuse.builder.checks.reference import Evaluator
from trt_fuse.builder.common.lora_inputs import layout_of, without_factors
from trt_fuse.builder.common.shapes import Shape
from trt_fuse.builder.common.signature import ModelInput, Tensors, is_float
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.lora.packing import random_inputs

_TIMESTEP = re.compile(r"^t$|time_?step")
_TIMESTEPS = 1000
_LARGE_GAIN = 100  # an input that is multiplied by this much is a fraction of the schedule
_UNKNOWN_RANGE = 2  # 0 and 1 suit nearly any table


class InputGenerator:
    """The same shapes always give the same values."""

    def __init__(self, model: Model, inputs: Sequence[ModelInput]) -> None:
        self._lora = layout_of(model.proto)
        inputs = list(without_factors({i.name: i for i in inputs}, self._lora).values())
        if model.proto.functions:
            model = Model(onnx.inliner.inline_local_functions(model.proto), model.folder)
        finder = RoleFinder(model)
        self._inputs = inputs
        self._roles = {i.name: finder.role_of(i.name) for i in inputs}
        indexed = {use.tensor for role in self._roles.values() for use in role.index_uses}
        self._weights = {t.name: tuple(t.dims) for t in model.proto.graph.initializer}
        self._computed = sorted(indexed - self._weights.keys())
        self._measure = None
        if self._computed:
            self._measure = Evaluator(model, self._computed, limit_loops=True)

    def __call__(
        self, shapes: Mapping[str, Shape], smaller: Mapping[str, Shape] | None = None
    ) -> Tensors:
        """If the model must run to show the range of an index, it runs at the `smaller` shapes."""
        known = self._weights
        if self._measure is not None:
            # Shape inference often loses the class count of an export; a run with index 0 doesn't.
            results = self._measure(self._feed(smaller or shapes, None), only=self._computed)
            known = known | {name: results[name].shape for name in self._computed}
        return self._feed(shapes, known)

    def _feed(self, shapes: Mapping[str, Shape], known: Mapping[str, Shape] | None) -> Tensors:
        rng = np.random.default_rng(0)
        feed = {}
        for model_input in self._inputs:
            role = self._roles[model_input.name]
            limit = min(
                (1 if known is None else known[use.tensor][use.axis] for use in role.index_uses),
                default=None,
            )
            values = _values(model_input, shapes[model_input.name], role, limit, rng)
            feed[model_input.name] = np.asarray(values).astype(model_input.dtype)
        if self._lora:
            feed |= random_inputs(self._lora, rank=shapes[self._lora.inputs[0].name][1])
        return feed


def _values(
    model_input: ModelInput, shape: Shape, role: Role, limit: int | None, rng: np.random.Generator
) -> NDArray[Any]:
    name = model_input.name.lower()
    if limit is not None and "mask" not in name:
        return _indices(model_input, shape, role, limit, rng)
    if "mask" in name:
        return _padding_mask(shape)
    is_named_timestep = bool(_TIMESTEP.search(name))
    gain = role.angle_gain or role.gain * is_named_timestep
    if gain >= _LARGE_GAIN:
        return _fractional_timesteps(model_input.dtype, shape, gain, rng)
    if is_named_timestep:
        return rng.integers(1, _TIMESTEPS, shape)
    if model_input.dtype == np.uint8:  # pixels
        return rng.integers(0, 256, shape)
    if not is_float(model_input.dtype):
        return rng.integers(int(role.positive), _UNKNOWN_RANGE, shape)
    if not role.positive:
        return rng.standard_normal(shape, np.float32)
    values = rng.uniform(0.05, 0.95, shape)
    axis = role.distribution_axis
    if axis is not None and -len(shape) <= axis < len(shape):
        values /= values.sum(axis, keepdims=True)
    return values


def _fractional_timesteps(
    dtype: np.dtype[Any], shape: Shape, gain: float, rng: np.random.Generator
) -> NDArray[Any]:
    """Values up to 1, as FLUX takes for its timestep and guidance and multiplies by `gain`."""
    if not is_float(dtype):
        return rng.integers(1, max(int(_TIMESTEPS / gain), 1) + 1, shape)
    if dtype.itemsize == 2:  # the product is then exact. Its rounding would turn a sine around
        return np.asarray(0.5 ** rng.integers(0, 4, shape))
    return np.asarray(rng.integers(1, _TIMESTEPS, shape) / _TIMESTEPS)


def _indices(
    model_input: ModelInput, shape: Shape, role: Role, limit: int, rng: np.random.Generator
) -> NDArray[Any]:
    dtype = model_input.dtype
    storable = np.iinfo(dtype if dtype.kind in "iu" else np.int8)
    limit = max(min(limit, storable.max), 1)
    if "position" in model_input.name.lower() and shape:
        return np.broadcast_to(np.arange(shape[-1]) % limit, shape)
    values = np.asarray(rng.integers(0, limit, shape))
    ignored = role.ignored_label
    if ignored is not None and storable.min <= ignored <= storable.max:
        values.reshape(-1)[2::5] = ignored  # from the third, so that a shifted pair keeps a label
    return values


def _padding_mask(shape: Shape) -> NDArray[Any]:
    """Ones, with the last quarter of the last sample as padding. No row is all padding."""
    mask = np.ones(shape)
    if len(shape) > 1 and shape[0] > 1:
        mask[-1, ..., shape[-1] - shape[-1] // 4 :] = 0
    return mask

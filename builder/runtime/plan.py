"""Loads a plan into TensorRT's runtime, and runs it."""

import functools
import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_fuse.builder.common.backends import Backend
from trt_fuse.builder.common.shapes import Shape, spell_shapes
from trt_fuse.builder.runtime.provenance import Provenance
from trt_fuse.builder.trt.build_plan import numpy_name
from trt_fuse.builder.trt.profiles import Ranges, read_profiles
from trt_fuse.builder.trt.weight_streaming import set_weight_streaming_budget
from trt_fuse.errors import InputError, TrtFuseError
from trt_fuse.plugins.gpu import Gpu
from trt_fuse.plugins.library import register

_TYPES = ("FLOAT", "HALF", "BF16", "FP8", "INT8", "UINT8", "INT32", "INT64", "BOOL")


@dataclass(frozen=True)
class Input:
    """An input of a plan. The shapes are those of its first profile."""

    dtype: np.dtype[Any]
    min_shape: Shape
    max_shape: Shape
    on_host: bool = False  # its values decide a shape


class TensorRtPlan:
    """A loaded plan. Make every call with its CUDA context current."""

    def __init__(
        self,
        provenance: Provenance,
        gpu: Gpu,
        allow_host_code: bool,
        budget: int | None,
        shared_scratch: bool,
    ) -> None:
        provenance.require_runs_on(gpu)
        trt, logger = load_backend(provenance.backend)
        runtime = trt.Runtime(logger)
        runtime.engine_host_code_allowed = allow_host_code
        engine = runtime.deserialize_cuda_engine(provenance.plan.read_bytes())
        if engine is None:
            raise provenance.refusal(gpu, str(trt.__version__))
        self.profiles = read_profiles(trt, engine)
        self.inputs, self.outputs = _describe(trt, engine, self.profiles[0])
        set_weight_streaming_budget(engine, budget)
        # Read after the budget is set, since streamed weights pass through the same memory.
        self.scratch_bytes = int(engine.device_memory_size_v2)
        strategy = trt.ExecutionContextAllocationStrategy
        self._context = engine.create_execution_context(
            strategy.USER_MANAGED if shared_scratch else strategy.STATIC
        )
        if self._context is None:
            raise TrtFuseError(f"Cannot prepare {provenance.plan} to run. Free some GPU memory.")
        self._owners = (runtime, engine)  # a tuple lets go of its last item first

    def set_profile(self, index: int, stream: int) -> None:
        """Switches from the first profile, or the last one set. `set_shapes` must follow."""
        try:
            self._context.set_optimization_profile_async(index, stream)
        except RuntimeError as error:
            raise TrtFuseError(
                f"TensorRT can't switch to profile {index}. Its log has the cause."
            ) from error

    def set_shapes(
        self, shapes: Mapping[str, Shape], host_values: Mapping[str, NDArray[Any]]
    ) -> dict[str, Shape]:
        """Returns the outputs' shapes. The caller keeps `host_values` alive and unchanged."""
        context = self._context
        self._set_addresses({name: array.ctypes.data for name, array in host_values.items()})
        try:
            accepted = all(map(context.set_input_shape, shapes, shapes.values()))
            accepted = accepted and not context.infer_shapes()
        except RuntimeError:
            accepted = False
        if not accepted:
            values = "".join(f", {name}={array.tolist()}" for name, array in host_values.items())
            raise InputError(
                f"The engine doesn't take {spell_shapes(shapes)}{values} together. Give the axes "
                "that inputs share one size, and keep to the profile."
            )
        outputs = {name: tuple(context.get_tensor_shape(name)) for name in self.outputs}
        for name, shape in outputs.items():
            if -1 in shape:
                raise _unsupported(name, "has a shape that depends on the data")
        return outputs

    def set_scratch(self, address: int) -> None:
        """Gives a plan that was loaded with `shared_scratch` its `scratch_bytes` of memory."""
        self._context.set_device_memory(address, self.scratch_bytes)

    def execute(self, addresses: Mapping[str, int], stream: int) -> None:
        """Enqueues one run. `addresses` has every tensor that is on the device."""
        self._set_addresses(addresses)
        if not self._context.execute_async_v3(stream):
            raise TrtFuseError("TensorRT failed to run the engine. Its log has the cause.")

    def _set_addresses(self, addresses: Mapping[str, int]) -> None:
        for name, address in addresses.items():
            if not self._context.set_tensor_address(name, address):
                raise TrtFuseError(f"TensorRT refused the address of {name!r}.")


@functools.cache
def load_backend(backend: Backend) -> tuple[Any, Any]:
    """Imports the backend and its plugins. Returns it, and a logger that must never be freed.

    Unlike the builder's import, this leaves Polygraphy alone: the process is the caller's.
    """
    try:
        trt = importlib.import_module(backend.module)
        logger = trt.Logger(trt.Logger.WARNING)
    except Exception as error:  # a missing shared library surfaces as several types
        raise InputError(
            f"The engine needs {backend.title}, which can't be imported: {error}. "
            f"Install it: {backend.install_command}"
        ) from None
    if backend.takes_plugins:
        register(trt)
    trt.init_libnvinfer_plugins(logger, "")
    return trt, logger


def _describe(
    trt: Any, engine: Any, profile: Ranges
) -> tuple[dict[str, Input], dict[str, np.dtype[Any]]]:
    inputs, outputs = {}, {}
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        kind = engine.get_tensor_dtype(name)
        if kind.name not in _TYPES:
            raise _unsupported(name, f"is of type {kind.name}")
        if engine.get_tensor_format(name) != trt.TensorFormat.LINEAR:
            raise _unsupported(name, "is not in the linear format")
        dtype = np.dtype(numpy_name(kind))
        on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
        if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
            low, _, high = map(tuple, profile.shapes[name])
            inputs[name] = Input(dtype, low, high, on_host)
        elif on_host:
            raise _unsupported(name, "is an output on the host")
        else:
            outputs[name] = dtype
    return inputs, outputs


def _unsupported(name: str, trait: str) -> InputError:
    return InputError(f"Engine can't run this plan: {name!r} {trait}. Use TensorRT's own API.")

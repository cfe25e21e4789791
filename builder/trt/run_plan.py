"""Runs a plan on the GPU."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the names of BF16 and FP8)
import numpy as np

from trt_fuse.builder.common.backends import Backend
from trt_fuse.builder.common.child import JobFailed, Progress
from trt_fuse.builder.common.shapes import spell_shapes
from trt_fuse.builder.common.signature import Tensors
from trt_fuse.builder.trt.build_plan import numpy_name
from trt_fuse.builder.trt.load_backend import import_tensorrt
from trt_fuse.builder.trt.logger import logger_of
from trt_fuse.builder.trt.profiles import profiles_holding, read_profiles
from trt_fuse.builder.trt.weight_streaming import set_weight_streaming_budget
from trt_fuse.errors import TrtFuseError
from trt_fuse.install import pip_command

_MACHINE_PROBLEMS = {
    "UNSUPPORTED_CC": "it was not built for this GPU's compute capability",
    "OLD_CUDA_DRIVER": "the CUDA driver is too old",
    "OLD_CUDA_RUNTIME": "the CUDA runtime is too old",
    "INSUFFICIENT_GPU_MEMORY": "the GPU has too little memory",
}


class CannotRunHere(TrtFuseError):
    """The plan can't run on this machine, although it may well be correct."""


@dataclass(frozen=True)
class RunJob:
    """Runs each feed in every profile that holds it, and returns its outputs by profile index.

    Each profile has kernels of its own, so running a feed in one says nothing about the others.
    """

    backend: Backend
    plan: Path
    feeds: Sequence[Tensors]
    allow_host_code: bool = False

    def __call__(self, progress: Progress) -> list[dict[int, Tensors]]:
        trt = import_tensorrt(self.backend)
        results: list[dict[int, Tensors]] = [{} for _ in self.feeds]
        with open_engine(trt, self.backend, self.plan, self.allow_host_code) as engine:
            try:
                set_weight_streaming_budget(engine, None)
            except TrtFuseError as error:
                raise CannotRunHere(str(error)) from None
            holders = [profiles_for(trt, engine, feed) for feed in self.feeds]
            for profile in sorted({index for indices in holders for index in indices}):
                with open_runner(engine, profile) as runner:
                    for feed, indices, result in zip(self.feeds, holders, results, strict=True):
                        if profile in indices:
                            result[profile] = infer(runner, feed)
        return results


@contextmanager
def open_engine(trt: Any, backend: Backend, path: Path, allow_host_code: bool) -> Iterator[Any]:
    """Yields an ICudaEngine, and keeps its runtime alive meanwhile."""
    runtime = trt.Runtime(logger_of(trt))
    plan = path.read_bytes()
    if hasattr(runtime, "get_engine_validity"):  # TensorRT-RTX
        _, faults = runtime.get_engine_validity(plan)
        for flag, cause in _MACHINE_PROBLEMS.items():
            if int(faults) & int(getattr(trt.EngineInvalidityDiagnostics, flag)):
                raise CannotRunHere(f"{backend.title} won't load the plan: {cause}")
    _expose_cuda_runtime()
    runtime.engine_host_code_allowed = allow_host_code  # Polygraphy's loader always allows it
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        if any("EngineHostCodeAllowed" in error for error in logger_of(trt).errors):
            raise CannotRunHere(
                "the engine holds host code. If you trust it, pass --allow-host-code"
            )
        raise JobFailed("the plan doesn't load")
    yield engine


def profiles_for(trt: Any, engine: Any, feed: Tensors) -> list[int]:
    """Returns the indices of the engine's profiles that hold `feed`, with the best one first."""
    profiles = read_profiles(trt, engine)
    if missing := profiles[0].shapes.keys() - feed.keys():
        raise JobFailed(f"the engine has inputs that the model lacks: {missing}")
    shapes = {name: array.shape for name, array in feed.items()}
    if not (indices := profiles_holding(profiles, shapes, feed)):
        raise JobFailed(f"none of its profiles holds the inputs {spell_shapes(shapes)}")
    return indices


@contextmanager
def open_runner(engine: Any, profile: int) -> Iterator[Any]:
    """Yields an active TrtRunner of Polygraphy's, with a new execution context."""
    from polygraphy.backend.trt import TrtRunner
    from polygraphy.exception import PolygraphyException

    try:
        with TrtRunner(engine, optimization_profile=profile or None) as runner:  # 0 is the default
            yield runner
    except PolygraphyException as error:
        raise JobFailed(str(error)) from None


def infer(runner: Any, feed: Tensors) -> Tensors:
    """Runs one feed. It passes raw bytes, because Polygraphy knows no NumPy type for BF16."""
    inputs, outputs = raw_feed(runner, feed), {}
    for name, raw in runner.infer(inputs, check_inputs=False, return_raw_buffers=True).items():
        dtype, shape = _dtype_of(runner, name), tuple(raw.shape)
        used = raw.array[: math.prod(shape) * dtype.itemsize]
        outputs[name] = used.view(dtype).reshape(shape).copy()  # the runner reuses its buffers
    return outputs


def raw_feed(runner: Any, feed: Tensors) -> dict[str, Any]:
    from polygraphy.common import FormattedArray

    names = set(runner.get_input_metadata(use_numpy_dtypes=False))
    return {
        # TensorRT narrows the types it lacks, such as DOUBLE.
        name: FormattedArray(
            feed[name].astype(_dtype_of(runner, name), order="C").reshape(-1).view(np.uint8),
            shape=feed[name].shape,
        )
        for name in names
    }


def _dtype_of(runner: Any, name: str) -> np.dtype[Any]:
    return np.dtype(numpy_name(runner.engine.get_tensor_dtype(name)))


def _expose_cuda_runtime() -> None:
    """Adds the folder of libcudart to LD_LIBRARY_PATH, which is where Polygraphy looks."""
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        library = load_nvidia_dynamic_lib("cudart").abs_path
    except DynamicLibNotFoundError:
        command = pip_command("nvidia-cuda-runtime>=13,<14")
        raise CannotRunHere(f"the CUDA runtime library is missing ({command})") from None
    folders = [library and str(Path(library).parent), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))

"""Runs a plan on the GPU."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from trt_fuse.builder.common.backends import Backend
from trt_fuse.builder.common.child import JobFailed, Progress
from trt_fuse.builder.common.signature import Tensors
from trt_fuse.builder.trt.load_backend import import_tensorrt
from trt_fuse.errors import TrtFuseError
from trt_fuse.install import pip_command

_FAULTS_OF_THE_MACHINE = {
    "UNSUPPORTED_CC": "it doesn't support this GPU",
    "OLD_CUDA_DRIVER": "the CUDA driver is too old",
    "OLD_CUDA_RUNTIME": "the CUDA runtime is too old",
    "INSUFFICIENT_GPU_MEMORY": "the GPU has too little memory",
}


class CannotRunHere(TrtFuseError):
    """This machine can't run the plan, which says nothing about the plan."""


@dataclass(frozen=True)
class RunJob:
    backend: Backend
    plan: Path
    feeds: Sequence[Tensors]

    def __call__(self, progress: Progress) -> list[Tensors]:
        trt = import_tensorrt(self.backend)
        with open_runner(trt, self.backend, self.plan) as runner:
            return [infer(trt, runner, feed) for feed in self.feeds]


@contextmanager
def open_runner(trt: Any, backend: Backend, path: Path) -> Iterator[Any]:
    """Yields an active TrtRunner of Polygraphy's."""
    from polygraphy.backend import trt as polygraphy
    from polygraphy.exception import PolygraphyException

    runtime = trt.Runtime(polygraphy.get_trt_logger())
    plan = path.read_bytes()
    if hasattr(runtime, "get_engine_validity"):  # TensorRT-RTX
        _, faults = runtime.get_engine_validity(plan)
        for flag, cause in _FAULTS_OF_THE_MACHINE.items():
            if int(faults) & int(getattr(trt.EngineInvalidityDiagnostics, flag)):
                raise CannotRunHere(f"{backend.title} won't load the plan: {cause}")
    _expose_cuda_runtime()
    # Polygraphy's own loader would let a plan run the host code that is embedded in it.
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        raise JobFailed("the plan doesn't load")
    try:
        with polygraphy.TrtRunner(engine) as runner:
            yield runner
    except PolygraphyException as error:
        raise JobFailed(str(error)) from None


def infer(trt: Any, runner: Any, feed: Tensors) -> Tensors:
    """Passes raw bytes both ways, because Polygraphy knows no NumPy type for BF16."""
    inputs, outputs = raw_feed(trt, runner, feed), {}
    for name, raw in runner.infer(inputs, check_inputs=False, return_raw_buffers=True).items():
        dtype, shape = _dtype_of(trt, runner, name), tuple(raw.shape)
        used = raw.array[: math.prod(shape) * dtype.itemsize]
        outputs[name] = used.view(dtype).reshape(shape).copy()  # the runner reuses its buffers
    return outputs


def raw_feed(trt: Any, runner: Any, feed: Tensors) -> dict[str, Any]:
    from polygraphy.common import FormattedArray

    names = set(runner.get_input_metadata(use_numpy_dtypes=False))
    if not names <= set(feed):
        raise JobFailed(f"the engine has inputs that the model lacks: {names - set(feed)}")
    return {
        # TensorRT narrows the types it lacks, such as DOUBLE.
        name: FormattedArray(
            feed[name].astype(_dtype_of(trt, runner, name), order="C").reshape(-1).view(np.uint8),
            shape=feed[name].shape,
        )
        for name in names
    }


def _dtype_of(trt: Any, runner: Any, name: str) -> np.dtype[Any]:
    dtype = runner.engine.get_tensor_dtype(name)
    scalar: type = ml_dtypes.bfloat16 if dtype == trt.DataType.BF16 else trt.nptype(dtype)
    return np.dtype(scalar)


def _expose_cuda_runtime() -> None:
    """Polygraphy searches LD_LIBRARY_PATH for libcudart, and not where CUDA 13's wheel puts it."""
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        library = load_nvidia_dynamic_lib("cudart").abs_path
    except DynamicLibNotFoundError:
        command = pip_command("nvidia-cuda-runtime>=13,<14")
        raise CannotRunHere(f"the CUDA runtime library is missing ({command})") from None
    folders = [library and str(Path(library).parent), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))

"""The public face of the runtime."""

import atexit
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from trt_fuse.builder.common.paths import StrPath
from trt_fuse.builder.runtime.cuda import Context, stream_handle
from trt_fuse.builder.runtime.plan import Input
from trt_fuse.builder.runtime.provenance import read_provenance
from trt_fuse.builder.runtime.session import Session
from trt_fuse.builder.runtime.tensorrt_plan import TensorRtPlan
from trt_fuse.errors import InputError


class Engine:
    """A plan, loaded with the plugins into the current CUDA context or onto GPU `device`.

    `inputs` gives each input's `dtype`, `min_shape` and `max_shape`; `outputs`, each one's type.
    """

    inputs: Mapping[str, Input]
    outputs: Mapping[str, np.dtype[Any]]

    def __init__(
        self, path: StrPath, *, device: int | None = None, cuda_graphs: bool = True
    ) -> None:
        provenance = read_provenance(Path(path))
        self._context = Context(device)
        with self._context.current():
            plan = TensorRtPlan(provenance, self._context.gpu())
            self._session = Session(plan, self._context, cuda_graphs)
        self.inputs = MappingProxyType(plan.inputs)
        self.outputs = MappingProxyType(plan.outputs)
        self._lock = threading.Lock()
        self._release = weakref.finalize(self, self._session.close)
        # Registered last, so it runs before pycuda.autoinit's handler destroys the context.
        atexit.register(self._release)

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        out: Mapping[str, Any] | None = None,
        stream: Any = None,
    ) -> dict[str, Any]:
        """Returns the outputs by name: those in `out`, and new arrays for the rest.

        New arrays come from the library of the first device array, or else from NumPy. The run is
        ordered with `stream` and with the arrays' current streams, and is waited for only if some
        array is on the host.
        """
        handle = None if stream is None else stream_handle(stream)
        with self._lock:
            if not self._release.alive:
                raise InputError("The engine is closed. Load it again.")
            with self._context.current():
                return self._session.run(inputs, {} if out is None else out, handle)

    def close(self) -> None:
        """Waits for its runs and frees its GPU memory. Results stay valid."""
        with self._lock:
            atexit.unregister(self._release)
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

"""`Engine`: loads a plan and runs it on the caller's arrays."""

import atexit
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from trt_fuse.builder.common.paths import StrPath
from trt_fuse.builder.common.sizes import parse_size
from trt_fuse.builder.runtime.cuda import Context, stream_handle
from trt_fuse.builder.runtime.plan import Input, TensorRtPlan
from trt_fuse.builder.runtime.provenance import read_provenance
from trt_fuse.builder.runtime.session import Session
from trt_fuse.builder.trt.profiles import Ranges
from trt_fuse.builder.trt.weight_streaming import NOT_STREAMABLE
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.lora.packing import Lora, pack


class Engine:
    """A plan, loaded with the plugins into the current CUDA context or onto GPU `device`.

    `inputs` gives each input's `dtype`, and its `min_shape` and `max_shape` in the first profile.
    `outputs` gives each output's type, and `profiles[i].shapes` each input's min, opt and max.

    `weight_streaming_budget`, in bytes or like "4GB", limits the weights that an engine built with
    `weight_streaming` keeps on the GPU. A version-compatible plan holds code that runs on the CPU,
    so it loads only with `allow_host_code`.

    Engines with `shared_scratch` keep their activations in one allocation, and so run in turn.
    """

    inputs: Mapping[str, Input]
    outputs: Mapping[str, np.dtype[Any]]
    profiles: tuple[Ranges, ...]

    def __init__(
        self,
        path: StrPath,
        *,
        device: int | None = None,
        cuda_graphs: bool = True,
        weight_streaming_budget: int | str | None = None,
        allow_host_code: bool = False,
        shared_scratch: bool = False,
    ) -> None:
        provenance = read_provenance(Path(path))
        provenance.require_trusted(allow_host_code)
        budget = None
        if weight_streaming_budget is not None:
            budget = parse_size(str(weight_streaming_budget), "The weight-streaming budget")
            if provenance.has_record and not provenance.options.weight_streaming:
                raise InputError(NOT_STREAMABLE)
        self._context = Context(device)
        with self._context.current():
            plan = TensorRtPlan(
                provenance, self._context.gpu(), allow_host_code, budget, shared_scratch
            )
            self._session = Session(plan, self._context, cuda_graphs, shared_scratch)
        self.inputs = MappingProxyType(plan.inputs)
        self.outputs = MappingProxyType(plan.outputs)
        self.profiles = tuple(plan.profiles)
        self._lora = provenance.lora
        self._lock = threading.Lock()
        self._release = weakref.finalize(self, self._session.close)
        # Registered last, so it runs before pycuda.autoinit's handler destroys the context.
        atexit.register(self._release)

    @property
    def active_profile(self) -> int:
        """The index of the profile that the last run used."""
        return self._session.profile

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
        array is on the host. Of the profiles that hold the inputs, it uses the one whose opt shapes
        are nearest.
        """
        handle = None if stream is None else stream_handle(stream)
        with self._in_use():
            return self._session.run(inputs, {} if out is None else out, handle)

    def lora_inputs(self, *loras: Lora) -> dict[str, Any]:
        """Returns the further inputs, as NumPy arrays, that make a run apply all of `loras`.

        Each maps layers' names to their factors (A, B), and a layer's weight gains B @ A. With
        none, the run gives the base model's result.
        """
        if self._lora is None:
            raise InputError(
                "The engine takes no LoRA, or has lost its ENGINE.json. Build it with --lora-rank."
            )
        return pack(self._lora, loras)

    def latency_ms(self, inputs: Mapping[str, Any]) -> float:
        """Runs `inputs` many times, and returns the median time of a run without its copies."""
        with self._in_use():
            self._session.run(inputs, {}, None)
            return self._session.time_last_run()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._lock:
            if not self._release.alive:
                raise InputError("The engine is closed. Load it again.")
            with self._context.current():
                yield

    def close(self) -> None:
        """Waits for its runs and frees its GPU memory. Results stay valid."""
        with self._lock:
            atexit.unregister(self._release)
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

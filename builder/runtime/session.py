"""Owns the stream and the buffers of a loaded engine, and carries out its runs."""

import statistics
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from trt_fuse.builder.common.shapes import Shape
from trt_fuse.builder.runtime.arguments import choose_profile, input_views, output_views
from trt_fuse.builder.runtime.arrays import View, empty_like, view_of
from trt_fuse.builder.runtime.cuda import DEFAULT_STREAM, Context, Stream
from trt_fuse.builder.runtime.launcher import Launcher
from trt_fuse.builder.runtime.plan import TensorRtPlan
from trt_fuse.builder.trt.rounds import time_in_turns
from trt_fuse.plugins.harness.device_memory import DeviceMemory

_ALIGNMENT = 256  # what TensorRT asks of a tensor's address


class Session:
    """Runs one plan. Create and use it with `context` current."""

    def __init__(
        self, plan: TensorRtPlan, context: Context, cuda_graphs: bool, shared_scratch: bool
    ) -> None:
        self.profile = 0
        self._plan = plan
        self._context = context
        self._stream = Stream()
        self._launcher = Launcher(plan, self._stream, cuda_graphs, shared_scratch)
        self._buffers: dict[str, DeviceMemory] = {}
        self._host_values: dict[str, NDArray[Any]] = {}
        self._addresses: Mapping[str, int] = {}  # of the last run
        self._shapes_key: object = None
        self._output_shapes: dict[str, Shape] = {}

    def run(
        self, arrays: Mapping[str, Any], out: Mapping[str, Any], stream: int | None
    ) -> dict[str, Any]:
        inputs = input_views(arrays, self._plan.inputs)
        self._require_owned(inputs, "Input")
        self._set_shapes(inputs)
        given = output_views(out, self._plan.outputs, self._output_shapes, inputs)
        self._require_owned(given, "Output")
        models = [*inputs.values(), *given.values()]
        fresh = {
            name: empty_like(models, self._output_shapes[name], dtype)
            for name, dtype in self._plan.outputs.items()
            if name not in given
        }
        outputs = given | {name: view_of(array, name) for name, array in fresh.items()}
        sources = {name: view for name, view in inputs.items() if name not in self._host_values}
        # A new array's address changes from run to run, which would rule out a CUDA graph.
        addresses = self._addresses = {
            name: view.address
            if name not in fresh and _is_usable_in_place(view)
            else self._buffer(name, view.nbytes)
            for name, view in (sources | outputs).items()
        }
        views = [*inputs.values(), *outputs.values()]
        try:
            with self._stream.inserted_into(_streams_of(views, stream)):
                self._enqueue(sources, outputs, addresses)
        finally:
            # Copies from page-locked arrays are still pending, too.
            if not all(view.on_device for view in views):
                self._stream.synchronize()
        return {name: out[name] if name in given else fresh[name] for name in self._plan.outputs}

    def time_last_run(self) -> float:
        """Repeats the last run without its copies, and returns the median milliseconds."""

        def runs(count: int) -> None:
            for _ in range(count):
                self._launcher.launch(self._addresses)
            self._stream.synchronize()

        return statistics.median(ms for pair in time_in_turns(runs, runs) for ms in pair)

    def close(self) -> None:
        with self._context.current():
            try:
                self._stream.synchronize()
            finally:
                self._launcher.forget()
                self._buffers.clear()
                del self._launcher, self._plan  # TensorRT frees its memory in the current context
                self._stream.close()

    def _enqueue(
        self, inputs: Mapping[str, View], outputs: Mapping[str, View], addresses: Mapping[str, int]
    ) -> None:
        copy = self._stream.copy
        for name, view in inputs.items():
            if addresses[name] != view.address:
                copy(addresses[name], view.address, view.nbytes, from_host=not view.on_device)
        self._launcher.launch(addresses)
        for name, view in outputs.items():
            if addresses[name] != view.address:
                copy(view.address, addresses[name], view.nbytes, to_host=not view.on_device)

    def _require_owned(self, views: Mapping[str, View], role: str) -> None:
        for name, view in views.items():
            if view.on_device and view.nbytes:
                self._context.require_owns(view.address, f"{role} {name!r}")

    def _set_shapes(self, inputs: Mapping[str, View]) -> None:
        shapes = {name: view.shape for name, view in inputs.items()}
        values = {n: v.owner.copy() for n, v in inputs.items() if self._plan.inputs[n].on_host}
        key = (shapes, {name: array.tobytes() for name, array in values.items()})
        if key == self._shapes_key:
            return
        profile = choose_profile(self._plan.profiles, shapes, values)
        self._stream.synchronize()
        self._launcher.forget()
        self._shapes_key = None  # a refusal leaves the plan with some of the new shapes
        if profile != self.profile:
            self._plan.set_profile(profile, self._stream.handle)
            self.profile = profile
        self._host_values = values
        self._output_shapes = self._plan.set_shapes(shapes, values)
        self._shapes_key = key

    def _buffer(self, name: str, nbytes: int) -> int:
        """Returns a tensor's buffer. It grows only when the shapes change, and is idle then."""
        if name not in self._buffers or self._buffers[name].nbytes < nbytes:
            self._buffers.pop(name, None)
            self._buffers[name] = DeviceMemory(max(nbytes, 1))  # TensorRT refuses a null address
        return self._buffers[name].address


def _is_usable_in_place(view: View) -> bool:
    return view.on_device and view.nbytes > 0 and view.address % _ALIGNMENT == 0


def _streams_of(views: list[View], named: int | None) -> set[int]:
    """Returns the streams to order a run with. An array that names none is on the caller's."""
    streams = {view.stream or named or DEFAULT_STREAM for view in views if view.on_device}
    return streams if named is None else streams | {named}

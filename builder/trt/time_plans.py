"""Times two plans on the GPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trt_fuse.builder.common.backends import Backend
from trt_fuse.builder.common.child import JobFailed, Progress
from trt_fuse.builder.common.signature import Tensors
from trt_fuse.builder.trt.load_backend import import_tensorrt
from trt_fuse.builder.trt.rounds import Runs, time_in_turns
from trt_fuse.builder.trt.run_plan import open_engine, open_runner, profiles_for, raw_feed


@dataclass(frozen=True)
class TimeJob:
    """Times two plans in turns, each in its best profile for `feed`. No weights are streamed."""

    backend: Backend
    plan: Path
    reference: Path
    feed: Tensors
    allow_host_code: bool = False

    def __call__(self, progress: Progress) -> tuple[tuple[float, float], ...]:
        trt = import_tensorrt(self.backend)
        with self._ready(trt, self.plan) as first, self._ready(trt, self.reference) as second:
            return time_in_turns(first, second)

    @contextmanager
    def _ready(self, trt: Any, plan: Path) -> Iterator[Runs]:
        with (
            open_engine(trt, self.backend, plan, self.allow_host_code) as engine,
            open_runner(engine, profiles_for(trt, engine, self.feed)[0]) as runner,
            ExitStack() as buffers,
        ):
            # This binds the inputs, so the timed runs copy nothing. `inputs` must outlive them:
            # TensorRT reads a shape tensor from the host each time.
            inputs = raw_feed(runner, self.feed)
            runner.infer(inputs, check_inputs=False, return_raw_buffers=True)
            bind_outputs(trt, runner, buffers)

            def runs(count: int) -> None:
                for _ in range(count):
                    if not runner.context.execute_async_v3(runner.stream.ptr):
                        raise JobFailed("the engine doesn't run")
                runner.stream.synchronize()

            yield runs


def bind_outputs(trt: Any, runner: Any, buffers: ExitStack) -> None:
    """Gives each output a fixed address, in memory that lives until `buffers` is closed.

    Polygraphy's runner supplies outputs through an allocator written in Python, which TensorRT
    would call twice for each output in every timed run.
    """
    from polygraphy.cuda import DeviceArray

    context = runner.context
    for name in runner.output_allocator.buffers:  # an output that aliases an input has none
        size = max(context.get_max_output_size(name), 1)  # TensorRT refuses a null address
        if runner.engine.get_tensor_location(name) == trt.TensorLocation.HOST:
            array = np.empty(size, np.uint8)
            buffers.enter_context(array.data)
            address = array.ctypes.data
        else:
            address = buffers.enter_context(DeviceArray.raw((size,))).ptr
        unset = context.set_output_allocator(name, None)
        if not (unset and context.set_tensor_address(name, address)):
            raise JobFailed(f"the engine refuses a buffer for its output {name!r}")

"""Launches a plan, as a CUDA graph once a run repeats."""

import warnings
from collections.abc import Mapping

from trt_fuse.builder.runtime.cuda import Graph, Stream
from trt_fuse.builder.runtime.plan import TensorRtPlan
from trt_fuse.builder.runtime.scratch import scratch_of_current_context
from trt_fuse.errors import TrtFuseError


class Launcher:
    """Launches a plan. It keeps one graph, since changing the context makes older ones invalid."""

    def __init__(
        self, plan: TensorRtPlan, stream: Stream, cuda_graphs: bool, shared_scratch: bool
    ) -> None:
        self._plan = plan
        self._stream = stream
        self._may_capture = cuda_graphs
        self._last_addresses: Mapping[str, int] | None = None
        self._graph: Graph | None = None
        self._scratch = scratch_of_current_context() if shared_scratch else None
        self._scratch_address: int | None = None

    def launch(self, addresses: Mapping[str, int]) -> None:
        if self._scratch is None:
            self._launch(addresses)
            return
        with self._scratch.lent_to(self._stream, self._plan.scratch_bytes) as address:
            if address != self._scratch_address:  # a larger engine has moved it
                self.forget()
                self._plan.set_scratch(address)
                self._scratch_address = address
            self._launch(addresses)

    def _launch(self, addresses: Mapping[str, int]) -> None:
        # The first run after a change does work that can't be captured, such as loading kernels.
        if addresses != self._last_addresses:
            self.forget()
        elif self._may_capture and self._graph is None:
            self._capture(addresses)
        if self._graph is None:
            self._plan.execute(addresses, self._stream.handle)
        else:
            self._graph.launch()
        self._last_addresses = addresses

    def forget(self) -> None:
        """Drops the graph. Call it before the plan's profile or shapes change."""
        if self._graph is not None:
            self._graph.close()
        self._graph = self._last_addresses = None

    def _capture(self, addresses: Mapping[str, int]) -> None:
        stream = self._stream
        try:
            self._graph = Graph(stream, lambda: self._plan.execute(addresses, stream.handle))
        except TrtFuseError as error:  # loops and conditions wait for the GPU, for instance
            self._may_capture = False
            message = f"The engine can't be captured, and runs without a CUDA graph. {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

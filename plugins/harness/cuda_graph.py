"""Records launches as a CUDA graph."""

from collections.abc import Callable

from cuda.core import Device


class CapturedGraph:
    """Captures what `enqueue(stream_handle)` launches. It must not allocate or synchronize."""

    def __init__(self, enqueue: Callable[[int], None]) -> None:
        self.stream = Device().create_stream()
        builder = self.stream.create_graph_builder().begin_building("global")
        try:
            enqueue(int(builder.stream.handle))
        finally:
            builder.end_building()
        self._graph = builder.complete()

    def launch(self) -> None:
        self._graph.launch(self.stream)

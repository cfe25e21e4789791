"""A case on the GPU: its layer, and sets of buffers to rotate through so that the cache is cold."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from trt_fuse.bench.case import DISTINCT_ELEMENTS, Case
from trt_fuse.bench.timing import Launches, time_as_graph
from trt_fuse.errors import TrtFuseError
from trt_fuse.plugins.harness.device_memory import DeviceMemory
from trt_fuse.plugins.harness.numpy_run import logical, specs_of, stored
from trt_fuse.plugins.host import Layer, TensorSpec
from trt_fuse.plugins.spec import Array

_ROTATED_BYTES = 300e6  # six times an H100's L2
_MIN_SETS, _MAX_SETS = 2, 64
_MIN_CALLS = 8


@dataclass(frozen=True)
class Buffers:
    inputs: list[DeviceMemory]
    outputs: list[DeviceMemory]


def inputs_of(case: Case) -> tuple[list[Array], list[TensorSpec]]:
    """Returns a sample of the inputs (their first items), and the full-size specs."""
    shape = case.shape
    if case.batched:
        batch, *item = shape
        most = max(DISTINCT_ELEMENTS // case.item_size, 1)
        shape = (max(n for n in range(1, min(batch, most) + 1) if batch % n == 0), *item)
    sample = case.make_inputs(shape, np.random.default_rng(0))
    return sample, case.full_inputs(specs_of(sample, case.format))


class Workload:
    def __init__(self, case: Case) -> None:
        self.case = case
        sample, self.specs = inputs_of(case)
        self.expected = case.expected(sample)
        plugin = case.plugin(self.specs)
        self._order = plugin.order
        self.layer = Layer(case.op, plugin.fields, [self.specs[index] for index in plugin.order])
        self.read_bytes = sum(spec.nbytes for spec in self.layer.inputs)
        self.written_bytes = sum(spec.nbytes for spec in self.layer.outputs)
        count = math.ceil(_ROTATED_BYTES / (self.read_bytes + self.written_bytes))
        contents = list(map(stored, sample, specs_of(sample, case.format)))
        self.sets = [self._allocate(contents) for _ in range(np.clip(count, _MIN_SETS, _MAX_SETS))]
        self._workspace = DeviceMemory(self.layer.workspace_bytes)

    @property
    def rotation(self) -> list[int]:
        """Which set each call of one replay uses."""
        return list(range(len(self.sets))) * math.ceil(_MIN_CALLS / len(self.sets))

    @property
    def launches(self) -> Launches:
        return [functools.partial(self._launch, self.sets[index]) for index in self.rotation]

    def check(self) -> None:
        """Runs the plugin once, and raises unless the last items of its outputs are right."""
        self._launch(self.sets[0], 0)
        for memory, spec, expected in zip(
            self.sets[0].outputs, self.layer.outputs, self.expected, strict=True
        ):
            tail = TensorSpec(expected.shape, spec.dtype, spec.format)
            actual = logical(memory.read(spec.dtype, spec.nbytes - tail.nbytes), tail)
            if problem := self.case.disagreement(actual, expected):
                raise TrtFuseError(f"{self.case.label} is wrong, so it wasn't timed: {problem}.")

    def time(self) -> float:
        return time_as_graph(self.launches)

    def _launch(self, buffers: Buffers, stream: int) -> None:
        inputs = [buffers.inputs[index].address for index in self._order]
        outputs = [memory.address for memory in buffers.outputs]
        self.layer.enqueue(inputs, outputs, self._workspace.address, stream)

    def _allocate(self, contents: list[Array]) -> Buffers:
        inputs = [DeviceMemory(spec.nbytes) for spec in self.specs]
        for memory, array in zip(inputs, contents, strict=True):
            memory.fill_with(array)
        outputs = [DeviceMemory(spec.nbytes) for spec in self.layer.outputs]
        for memory in outputs:
            memory.fill_with(np.array([0xFF], np.uint8))  # NaN
        return Buffers(inputs, outputs)

"""Times the memory floor: the fastest of several kernels that only move a workload's bytes."""

import ctypes
import functools

import numpy as np

from trt_fuse.bench.timing import time_as_graph
from trt_fuse.bench.workload import Workload
from trt_fuse.plugins.harness import host_api
from trt_fuse.plugins.harness.device_memory import DeviceMemory

_PADDING = 16  # the kernels move whole vectors


def time_floor(workload: Workload) -> float:
    read, written = workload.read_bytes, workload.written_bytes
    sets = [
        (DeviceMemory(read + _PADDING), DeviceMemory(written + _PADDING)) for _ in workload.sets
    ]
    noise = np.random.default_rng(0).integers(0, 256, min(read, 2**22), np.uint8)
    for source, _ in sets:
        source.fill_with(noise)

    def launch(variant: int, index: int, stream: int) -> None:
        source, destination = (memory.address for memory in sets[index])
        host_api.call("memory_floor", source, destination, read, written, variant, stream)

    variants = ctypes.c_int32()
    host_api.call("memory_floor_variants", variants)
    return min(
        time_as_graph([functools.partial(launch, variant, index) for index in workload.rotation])
        for variant in range(variants.value)
    )

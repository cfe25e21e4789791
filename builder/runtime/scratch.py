"""Scratch memory that several engines use in turn, for their activations."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from cuda.bindings import driver

from trt_fuse.builder.runtime.cuda import Stream
from trt_fuse.plugins.harness.device_memory import DeviceMemory, checked


class SharedScratch:
    """One allocation, as large as the largest need so far. Use it with its context current."""

    def __init__(self) -> None:
        self._memory: DeviceMemory | None = None
        self._lock = threading.Lock()
        self._last_use = checked(
            driver.cuEventCreate(int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        )
        weakref.finalize(self, driver.cuEventDestroy, self._last_use)

    @contextmanager
    def lent_to(self, stream: Stream, nbytes: int) -> Iterator[int]:
        """Yields the address, and orders the block's work on `stream` after the last user's."""
        with self._lock:
            if self._memory is None or self._memory.nbytes < nbytes:
                checked(driver.cuEventSynchronize(self._last_use))
                self._memory = None  # frees it before the larger one is allocated
                self._memory = DeviceMemory(max(nbytes, 1))
            checked(driver.cuStreamWaitEvent(stream.handle, self._last_use, 0))
            try:
                yield self._memory.address
            finally:
                checked(driver.cuEventRecord(self._last_use, stream.handle))


_BY_CONTEXT: weakref.WeakValueDictionary[int, SharedScratch] = weakref.WeakValueDictionary()


def scratch_of_current_context() -> SharedScratch:
    """Returns the current CUDA context's scratch memory, which is freed with its last engine."""
    return _BY_CONTEXT.setdefault(int(checked(driver.cuCtxGetCurrent())), SharedScratch())

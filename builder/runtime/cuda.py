"""CUDA contexts, streams and graphs through the driver API, which every array library shares."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

from trt_fuse.errors import InputError
from trt_fuse.plugins.gpu import Gpu, GpuUnavailable, require_driver
from trt_fuse.plugins.harness.device_memory import checked

DEFAULT_STREAM = 1  # CU_STREAM_LEGACY. The meaning of 0 depends on how the caller was compiled.


class Context:
    """A CUDA context: the primary one of `device`. For None, the current one, or else GPU 0's."""

    def __init__(self, device: int | None) -> None:
        try:
            checked(driver.cuInit(0))
        except Exception as error:  # a missing driver surfaces as several unrelated types
            raise GpuUnavailable(
                "Cannot run an engine: no NVIDIA GPU with a CUDA 13 driver was found."
            ) from error
        require_driver()
        self._handle = checked(driver.cuCtxGetCurrent())
        if device is not None or not int(self._handle):
            count = checked(driver.cuDeviceGetCount())
            if not 0 <= (device or 0) < count:
                raise InputError(f"There is no GPU {device}. Pass a device from 0 to {count - 1}.")
            # Never released, as in the CUDA runtime: other libraries may come to rely on it.
            ordinal = checked(driver.cuDeviceGet(device or 0))
            self._handle = checked(driver.cuDevicePrimaryCtxRetain(ordinal))
        with self.current():
            self._device = checked(driver.cuCtxGetDevice())

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context current, and then restores the thread's stack, as PyCUDA expects."""
        checked(driver.cuCtxPushCurrent(self._handle))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def gpu(self) -> Gpu:
        attribute = driver.CUdevice_attribute
        major, minor = (
            int(checked(driver.cuDeviceGetAttribute(which, self._device)))
            for which in (
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        name = checked(driver.cuDeviceGetName(256, self._device))
        return Gpu(name.partition(b"\0")[0].decode(), (major, minor))

    def require_owns(self, address: int, label: str) -> None:
        attribute = driver.CUpointer_attribute
        failed, device = driver.cuPointerGetAttribute(
            attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address
        )
        if int(failed):
            raise InputError(f"{label} points to no CUDA memory. Has it been freed?")
        if int(device) != int(self._device):
            raise InputError(
                f"{label} is on GPU {int(device)}, but the engine is on GPU {int(self._device)}. "
                f"Move the array, or load the engine with device={int(device)}."
            )
        failed, owner = driver.cuPointerGetAttribute(
            attribute.CU_POINTER_ATTRIBUTE_CONTEXT, address
        )
        # Memory from a stream-ordered pool belongs to no context.
        if not int(failed) and int(owner) not in (0, int(self._handle)):
            raise InputError(
                f"{label} belongs to another CUDA context than the engine's. "
                "Load the engine while the array's context is current."
            )


class Stream:
    """The engine's own stream. The default one can't be captured, and runs must not overlap."""

    def __init__(self) -> None:
        non_blocking = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self.handle = int(checked(driver.cuStreamCreate(non_blocking)))
        self._event = checked(
            driver.cuEventCreate(int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        )

    @contextmanager
    def inserted_into(self, others: Iterable[int]) -> Iterator[None]:
        """Orders the block's work after what is on `others` now, and before their later work."""
        streams = list(others)
        for other in streams:
            if int(checked(driver.cuStreamIsCapturing(other))):
                raise InputError(
                    "An engine can't run on a stream that is being captured. Run it outside the "
                    "capture: it records a CUDA graph of its own."
                )
        for other in streams:
            self._order(other, self.handle)
        try:
            yield
        finally:
            for other in streams:
                self._order(self.handle, other)

    def _order(self, first: int, then: int) -> None:
        checked(driver.cuEventRecord(self._event, first))
        checked(driver.cuStreamWaitEvent(then, self._event, 0))

    def copy(
        self, target: int, source: int, nbytes: int, from_host: bool = False, to_host: bool = False
    ) -> None:
        to_device = driver.cuMemcpyHtoDAsync if from_host else driver.cuMemcpyDtoDAsync
        copy = driver.cuMemcpyDtoHAsync if to_host else to_device
        if nbytes:
            checked(copy(target, source, nbytes, self.handle))

    def synchronize(self) -> None:
        checked(driver.cuStreamSynchronize(self.handle))

    def close(self) -> None:
        driver.cuEventDestroy(self._event)
        driver.cuStreamDestroy(self.handle)


class Graph:
    """A CUDA graph of the work that `enqueue` launches. Raises TrtFuseError if capture fails."""

    def __init__(self, stream: Stream, enqueue: Callable[[], None]) -> None:
        self._stream = stream
        # The global mode would make other threads' allocations fail meanwhile.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        checked(driver.cuStreamBeginCapture(stream.handle, mode))
        try:
            enqueue()
        except BaseException:
            failed, partial = driver.cuStreamEndCapture(stream.handle)
            if not int(failed):
                driver.cuGraphDestroy(partial)
            raise
        recording = checked(driver.cuStreamEndCapture(stream.handle))
        try:
            self._executable = checked(driver.cuGraphInstantiate(recording, 0))
        finally:
            driver.cuGraphDestroy(recording)

    def launch(self) -> None:
        checked(driver.cuGraphLaunch(self._executable, self._stream.handle))

    def close(self) -> None:
        driver.cuGraphExecDestroy(self._executable)  # a launch in flight still completes


def stream_handle(stream: Any) -> int:
    """Takes a handle, or a stream of PyTorch, CuPy, PyCUDA or cuda-core."""
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        stream = (protocol() if callable(protocol) else protocol)[1]
    for attribute in ("cuda_stream", "ptr", "handle"):
        stream = getattr(stream, attribute, stream)
    if type(stream) is not int or stream < 0:
        raise InputError(
            f"stream is {stream!r}. Pass a stream of PyTorch, CuPy or PyCUDA, or its handle."
        )
    return stream or DEFAULT_STREAM

"""Device memory that NumPy arrays are copied to and from."""

import weakref
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from trt_fuse.errors import TrtFuseError


def checked(result: tuple[Any, ...]) -> Any:
    """Unwraps what a cuda-bindings driver call returns."""
    status, *values = result
    if status != driver.CUresult.CUDA_SUCCESS:
        raise TrtFuseError(f"CUDA failed with {status.name}.")
    return values[0] if values else None


class DeviceMemory:
    """An allocation of its own, so that compute-sanitizer sees any access past its end.

    Copies follow what is on the default stream, and are complete when they return.
    The address of an empty one is null.
    """

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.address = 0
        if nbytes:
            self.address = int(checked(driver.cuMemAlloc(nbytes)))
            weakref.finalize(self, driver.cuMemFree, self.address)

    @classmethod
    def holding(cls, array: NDArray[Any]) -> "DeviceMemory":
        memory = cls(array.nbytes)
        memory.write(array)
        return memory

    def write(self, array: NDArray[Any], offset: int = 0) -> None:
        source = np.ascontiguousarray(array)
        if offset + source.nbytes > self.nbytes:
            raise ValueError(f"{source.nbytes} bytes at {offset} don't fit in {self.nbytes}")
        if source.nbytes:
            checked(driver.cuMemcpyHtoD(self.address + offset, source.ctypes.data, source.nbytes))
            checked(driver.cuStreamSynchronize(0))

    def fill_with(self, array: NDArray[Any]) -> None:
        """Fills the allocation by repeating the array."""
        self.write(array)
        filled = array.nbytes
        while 0 < filled < self.nbytes:
            size = min(filled, self.nbytes - filled)
            checked(driver.cuMemcpyDtoD(self.address + filled, self.address, size))
            filled += size
        checked(driver.cuStreamSynchronize(0))

    def read(self, dtype: np.dtype[Any], offset: int = 0) -> NDArray[Any]:
        """Copies the memory from byte `offset` to the end into an array."""
        array = np.empty((self.nbytes - offset) // dtype.itemsize, dtype)
        if array.nbytes:
            checked(driver.cuMemcpyDtoH(array.ctypes.data, self.address + offset, array.nbytes))
        return array

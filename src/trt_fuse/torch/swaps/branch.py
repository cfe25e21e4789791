"""Puts small products on a second branch of a CUDA graph, where they overlap with other kernels."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from trt_fuse.torch.swaps.linears import is_eager_inference

T = TypeVar("T")


def fork(compute: Callable[[Tensor], T], x: Tensor) -> Callable[[], T]:
    """Starts `compute(x)`, and returns the function that joins the branch and gives the result.

    Outside a capture it uses the current stream, since launching is what takes the time there.
    """
    if not (is_eager_inference() and x.is_cuda and torch.cuda.is_current_stream_capturing()):
        result = compute(x)
        return lambda: result

    main = torch.cuda.current_stream(x.device)
    side = _side_stream(main)
    side.wait_stream(main)  # this also keeps an earlier result's memory until it has been read
    with torch.cuda.stream(side):
        result = compute(x)

    def join(_: Tensor = x) -> T:  # holds `x`, so that the main stream can't reuse its memory
        main.wait_stream(side)
        return result

    return join


@functools.cache
def _side_stream(main: torch.cuda.Stream) -> torch.cuda.Stream:
    return torch.cuda.Stream(main.device, priority=-1)

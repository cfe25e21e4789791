"""Fills torch.compile's caches for many cases at once, before any is timed."""

import contextlib
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any, NoReturn

import torch

from trt_fuse.bench.case import Baseline, Case
from trt_fuse.bench.cases import CASES
from trt_fuse.bench.peers import tensor_in
from trt_fuse.bench.workload import inputs_of

_CASES_PER_PROCESS = 4  # starting one takes about as long as compiling these
_MAX_PROCESSES = 8


class _Compiled(Exception):
    pass


def precompile(cases: Sequence[Case]) -> None:
    """Compiles in other processes, and runs nothing.

    A kernel is tuned on its first run, and a product's padding as it is compiled. Both are left to
    the benchmark's own process, since timings on a shared GPU would handicap torch.compile.
    """
    labels = [case.label for case in cases if case.is_ours and case.baseline == Baseline.FLOOR]
    cores = len(os.sched_getaffinity(0))
    processes = min(len(labels) // _CASES_PER_PROCESS, cores // 2, _MAX_PROCESSES)
    if processes < 2:
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
    # A case that fails here is compiled again when it is timed, and reported then.
    with pool, contextlib.suppress(BrokenExecutor):
        for label in labels:
            pool.submit(_compile_in_worker, label)


def compile_only(case: Case, device: str) -> None:
    from torch._inductor.compile_fx import compile_fx

    def stop(*_: Any) -> NoReturn:
        raise _Compiled

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        compile_fx(graph, inputs)
        return stop

    inputs = [
        tensor_in(torch.empty(spec.nbytes, dtype=torch.uint8, device=device), spec)
        for spec in inputs_of(case)[1]
    ]
    torch.compiler.reset()
    with torch.no_grad(), contextlib.suppress(_Compiled):
        torch.compile(case.eager(), backend=backend, dynamic=False)(*inputs)


def _compile_in_worker(label: str) -> None:
    from torch._inductor import config

    config.compile_threads = 1  # or each worker would start a pool of its own
    compile_only(next(case for case in CASES if case.label == label), "cuda")
    torch.cuda.empty_cache()

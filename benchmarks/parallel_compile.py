"""Compiles distinct pointwise groups serially, then on every core, then from the cache.

python benchmarks/parallel_compile.py [--groups 64]

Exits 1 unless the pool gains at least half as many times as there are cores, up to 16, and the
second run compiles nothing. The pool's time includes starting its processes.
"""

import argparse
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trt_fuse.builder.common.pool import usable_cores
from trt_fuse.builder.kernels.compile import compile_programs
from trt_fuse.graph_passes.pointwise.programs import function_program
from trt_fuse.plugins.jit.program import Program

UNARY = ["Sigmoid", "Tanh", "Relu", "Erf", "Exp", "Abs", "Sqrt", "Softplus"]
BINARY = ["Add", "Mul", "Sub", "Max"]


def groups(count: int) -> list[Program]:
    texts = (
        f"(x, y, z) => (r) {{ a = {join}(x, y) b = {first}(a) c = Mul(b, z) r = {last}(c) }}"
        for join, first, last in itertools.product(BINARY, UNARY, UNARY)
    )
    return [function_program(t, [np.float16] * 3, [3] * 3) for t in itertools.islice(texts, count)]


def seconds_to_compile(programs: Sequence[Program], cache: Path, workers: int) -> float:
    os.environ["XDG_CACHE_HOME"] = str(cache)
    start = time.perf_counter()
    compile_programs(programs, workers=workers)
    return time.perf_counter() - start


def stored_code(cache: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in cache.rglob("code.json")}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=64)
    *programs, warm_up = groups(parser.parse_args().groups + 1)
    # The driver's own cache would answer for NVRTC in every run after the first.
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    cores = usable_cores()
    with tempfile.TemporaryDirectory() as folder:
        seconds_to_compile([warm_up], Path(folder, "warm-up"), 1)
        serial = seconds_to_compile(programs, Path(folder, "serial"), 1)
        cache = Path(folder, "parallel")
        parallel = seconds_to_compile(programs, cache, cores)
        before = stored_code(cache)
        again = seconds_to_compile(programs, cache, cores)
        recompiled = len(stored_code(cache).items() - before.items())

    print(f"{len(before)} distinct groups, {cores} cores")
    print(f"serially    {serial:6.2f} s")
    print(f"in the pool {parallel:6.2f} s, {serial / parallel:.1f} times faster")
    print(f"again       {again:6.2f} s, {recompiled} compiled")
    met = serial / parallel >= min(cores, 16) / 2 and len(before) == len(programs)
    return 0 if met and not recompiled else 1


if __name__ == "__main__":
    sys.exit(main())

"""Times a first and a repeat build of the sample UNet. Exits 1 unless the repeat is 10x faster.

python benchmarks/repeat_build.py [--backend rtx] [--rounds 3]

Each build has a new process, and the first of each round an empty cache. A call is timed once
its imports are done, and is what the target is for. A command is timed whole, less the start of a
bare interpreter, so its time includes the imports.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import onnx

from trt_fuse.models import unet

TARGET = 10

_CALL = """
import sys, time
import trt_fuse.builder.steps
from trt_fuse import build
from trt_fuse.builder.common.backends import find_gpu
find_gpu()
start = time.perf_counter()
build(sys.argv[1], backend=sys.argv[2])
print(time.perf_counter() - start)
"""
_COMMAND = "from trt_fuse.cli import main; main()"


def run_python(code: str, *arguments: str) -> tuple[float, str]:
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)
    return time.perf_counter() - start, printed


def time_call(model: Path, backend: str) -> float:
    return float(run_python(_CALL, str(model), backend)[1])


def time_command(model: Path, backend: str) -> float:
    whole, _ = run_python(_COMMAND, "build", str(model), "--backend", backend)
    return whole - run_python("pass")[0]


def first_and_repeat(timer: Callable[[Path, str], float], model: Path, backend: str) -> list[float]:
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        for expected in ("miss", "hit"):
            seconds.append(timer(model, backend))
            outcome = json.loads(model.with_suffix(".engine.json").read_text())["cache"]
            if outcome != expected:
                sys.exit(f"A build that should have been a {expected} was a {outcome}.")
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    ratios = {}
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "unet.onnx")
        onnx.save(unet(), model)
        for name, timer in (("call", time_call), ("command", time_command)):
            rounds = [
                first_and_repeat(timer, model, options.backend) for _ in range(options.rounds)
            ]
            first, repeat = map(statistics.median, zip(*rounds, strict=True))
            ratios[name] = first / repeat
            print(f"{name:<8} first {first:.2f} s, repeat {repeat:.3f} s: {first / repeat:.1f}x")
    return int(ratios["call"] < TARGET)


if __name__ == "__main__":
    sys.exit(main())

"""What the benchmarks on whole models share: running trt-fuse, and reading its report."""

import json
import multiprocessing
import os
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Run:
    succeeded: bool
    seconds: float
    cpu_seconds: float
    peak_bytes: int  # resident, of the largest process

    def __str__(self) -> str:
        outcome = "" if self.succeeded else "FAILED after "
        times = f"{self.seconds:.1f} s ({self.cpu_seconds:.1f} s of CPU)"
        return f"{outcome}{times}, {self.peak_bytes / 1e9:.2f} GB at the peak"


def trt_fuse(*arguments: object) -> Run:
    return measured("trt-fuse", *arguments)


def measured(*command: object) -> Run:
    start = time.perf_counter()
    child = subprocess.Popen(list(map(str, command)))
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    seconds, cpu_seconds = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return Run(child.returncode == 0, seconds, cpu_seconds, usage.ru_maxrss * 1024)


def fuse(model: Path) -> tuple[Run, Counter[str]]:
    """Returns the number of sites of each fusion too."""
    report = model.with_name("report.json")
    run = trt_fuse("fuse", model, "-o", model.with_name("fused.onnx"), "--report", report)
    sites = json.loads(report.read_text())["fused"] if run.succeeded else []
    return run, Counter(site["fusion"] for site in sites)


def build(model: Path, *options: str) -> Run:
    engine = model.with_suffix(".engine")
    return trt_fuse("build", model, "-o", engine, "--backend", "rtx", *options)


def export_once(export: Callable[[Path], None], model: Path) -> None:
    """Exports in another process, as a command's peak memory starts at that of its parent."""
    if model.exists():
        return
    model.parent.mkdir(parents=True, exist_ok=True)
    process = multiprocessing.get_context("spawn").Process(target=export, args=[model])
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"Could not export {model}.")

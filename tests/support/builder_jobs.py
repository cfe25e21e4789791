"""Jobs for `run_in_child`. The child must be able to import them, so they can't live in a test."""

import os
import sys
import time
from pathlib import Path

from trt_fuse.errors import InputError


def report_twice(progress):
    progress("first", None)
    progress("second", 0.5)
    return os.getpid()


def refuse(progress):
    raise InputError("Bad input. Fix it.")


def log_and_raise(progress):
    print("[E] cudaError 35 In query at /src/device.cpp:1")
    print("[E] Out of workspace In build at /src/builder.cpp:12", file=sys.stderr)
    raise RuntimeError("no plan")


def die(number, progress):
    os.kill(os.getpid(), number)


def stall(progress):
    progress(f"Timing tactics in process {os.getpid()}", 0.25)
    time.sleep(600)


def log_and_stall(progress):
    print("[V] Timing tactics")
    time.sleep(600)


class StalledBuild:
    """Takes BuildJob's place: writes half a plan, then says nothing more."""

    def __init__(self, plan, **others):
        self.plan = Path(plan)

    def __call__(self, progress):
        self.plan.write_bytes(b"half a plan")
        stall(progress)


def config_of(job, progress):
    """What a BuildJob asks of the real builder, as the builder's config reports it."""
    trt, parsed, _ = job._parse(progress)
    config = job._config(trt, parsed, None)
    return {
        "flags": {
            name for name, flag in trt.BuilderFlag.__members__.items() if config.get_flag(flag)
        },
        "verbosity": config.profiling_verbosity.name,
        "workspace": config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE),
        "level": config.builder_optimization_level,
        "profiles": config.num_optimization_profiles,
    }

"""Jobs that take the place of the pool's own, to make a build misbehave or to watch it."""

import signal
from pathlib import Path

import numpy as np
import onnx

from support import builder_jobs
from support.builder_models import parse
from trt_fuse.builder.common.child import run_in_child
from trt_fuse.builder.parallel.jobs import ENGINE, TIMINGS, EngineJob, MergeTimings
from trt_fuse.builder.parallel.paths import ROOT


def scaled(path, seed=0, name="x", rows="2", external=False):
    """Saves a model of one node, which builds quickly. `seed` chooses its weights."""
    weights = np.random.default_rng(seed).random(512, np.float32)
    shape = f"float[{rows},512]"
    model = parse(f"({shape} {name}) => ({shape} y) {{ y = Mul({name}, w) }}", w=weights)
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=external, location=f"{path.name}.data")
    return path


class Misbehaving(EngineJob):
    """Crashes on crash.onnx and stalls on stall.onnx, each time with half a plan written."""

    def __call__(self, progress, root=ROOT):
        if self.model.stem not in ("crash", "stall"):
            return super().__call__(progress, root)
        (self.folder / ENGINE).write_bytes(b"half a plan")
        if self.model.stem == "crash":
            builder_jobs.die(signal.SIGKILL, progress)
        return run_in_child(builder_jobs.stall, progress)


class Timing(EngineJob):
    """TensorRT-RTX times nothing, so this gives each model a timing: its name."""

    def __call__(self, progress, root=ROOT):
        result = super().__call__(progress, root)
        with (self.folder / TIMINGS).open("ab") as timings:
            timings.write(f"<{self.model.stem}>".encode())
        return result


class JoinTimings(MergeTimings):
    def __call__(self, progress, root=ROOT):
        (self.folder / TIMINGS).write_bytes(b"".join(file.read_bytes() for file in self.reads))

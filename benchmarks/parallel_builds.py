"""Times independent builds one at a time and in parallel: python benchmarks/parallel_builds.py

Each model is the sample UNet with other weights. The times are those of the whole command, checks
included, with no cache. It fails if two jobs at once are under 1.6 times as fast as one.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from measured_cli import trt_fuse

from trt_fuse.graph_passes.io.model_io import Model, save_model
from trt_fuse.models import unet

TARGET = 1.6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=8)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.jobs < 2:
        parser.error("--jobs must be 2 or more")
    seconds: dict[int, list[float]] = {1: [], options.jobs: []}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        models = [folder / f"unet{seed}.onnx" for seed in range(options.models)]
        for seed, model in enumerate(models):
            save_model(Model(unet(seed=seed), folder), model)
        words = ["build", *models, "-o", folder / "engines", "--backend=rtx", "--no-cache"]
        for jobs in list(seconds) * options.rounds:  # in turns, so that a drift affects both
            run = trt_fuse(*words, "-j", jobs)
            if not run.succeeded:
                raise SystemExit(f"-j {jobs}: {run}")
            seconds[jobs].append(run.seconds)

    print(f"\n{options.models} models on {len(os.sched_getaffinity(0))} cores")
    for jobs, times in seconds.items():
        spread = f"{min(times):.1f} to {max(times):.1f}"
        print(f"-j {jobs}: {statistics.median(times):.1f} s ({spread})")
    serial, parallel = map(statistics.median, seconds.values())
    print(f"{serial / parallel:.2f} times as fast; the target is {TARGET}")
    raise SystemExit(serial / parallel < TARGET)


if __name__ == "__main__":
    main()

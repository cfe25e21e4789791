"""Runs an engine on inputs from a file, times it and saves its outputs: `trt-fuse run`."""

import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trt_fuse.builder.artifacts.record import Record, read_record
from trt_fuse.builder.common.lora_inputs import without_factors
from trt_fuse.builder.common.paths import protect_inputs, record_path
from trt_fuse.builder.common.signature import ModelInput, Tensors, is_float
from trt_fuse.builder.common.user_inputs import read_inputs
from trt_fuse.builder.runtime.arguments import choose_profile
from trt_fuse.builder.runtime.engine import Engine
from trt_fuse.builder.runtime.plan import Input
from trt_fuse.builder.trt.profiles import Ranges
from trt_fuse.errors import InputError
from trt_fuse.files import staged_files
from trt_fuse.graph_passes.lora.layout import Layout
from trt_fuse.graph_passes.lora.packing import pack


@dataclass(frozen=True)
class Run:
    """One set of inputs and its result."""

    inputs: Tensors
    outputs: Tensors
    profile: int
    latency_ms: float


def run_engine(
    path: Path,
    inputs: Path | None,
    output: Path | None,
    report: Callable[[Run], None],
    *,
    allow_host_code: bool = False,
    weight_streaming_budget: int | str | None = None,
) -> None:
    """Runs each set of `inputs`, or else random inputs at each profile's opt shapes.

    Whatever can be checked without a GPU is checked before the engine is loaded.
    """
    record, feeds = read_record(path), None
    if output is not None:
        if output.suffix != ".npz":
            raise InputError(f"Cannot write {output}: the outputs need a name that ends in .npz.")
        protect_inputs([output], path, filter(None, [record_path(path), inputs]), data=())
    if record is not None and record.bindings:
        feeds = _feeds(*_recorded_inputs(record), inputs, record.lora)
    with ExitStack() as stack:
        archive = None if output is None else stack.enter_context(_staged_archive(output))
        engine = stack.enter_context(
            Engine(
                path,
                allow_host_code=allow_host_code,
                weight_streaming_budget=weight_streaming_budget,
            )
        )
        feeds = feeds or _feeds(engine.inputs, engine.profiles, inputs)
        latencies: dict[object, float] = {}
        for number, feed in enumerate(feeds):
            outputs = engine.run(feed)
            if archive is not None:
                _add_arrays(archive, outputs, f"{number}/" if len(feeds) > 1 else "")
            # Timing takes seconds, so sets that differ only in their data share one.
            key = tuple(
                a.tobytes() if engine.inputs[n].on_host else a.shape for n, a in feed.items()
            )
            if key not in latencies:
                latencies[key] = engine.latency_ms(feed)
            report(Run(feed, outputs, engine.active_profile, latencies[key]))


def _recorded_inputs(record: Record) -> tuple[dict[str, Input], list[Ranges]]:
    """Describes the engine's inputs and profiles as `Engine` would, but with no GPU."""
    first = record.profile
    try:
        inputs = {
            b.name: Input(
                np.dtype(b.dtype), first.min[b.name], first.max[b.name], b.is_shape_tensor
            )
            for b in record.bindings
            if b.is_input
        }
    except (KeyError, TypeError) as error:
        raise InputError(
            f"The engine's record describes an input wrongly ({error}). Build the engine again."
        ) from error
    ranges = [Ranges.of(profile).shapes for profile in record.profiles]
    return inputs, [Ranges({name: shapes[name] for name in inputs}) for shapes in ranges]


def _feeds(
    inputs: Mapping[str, Input],
    profiles: Sequence[Ranges],
    path: Path | None,
    lora: Layout | None = None,
) -> list[Tensors]:
    """An engine with LoRA branches gets zero factors, and so runs as the base model."""
    inputs, factors = without_factors(inputs, lora), pack(lora) if lora else {}
    if path is None:
        return [_random_feed(inputs, profile) | factors for profile in profiles]
    any_sizes = [ModelInput(n, i.dtype, (None,) * len(i.min_shape)) for n, i in inputs.items()]
    feeds = [feed | factors for feed in read_inputs(path, any_sizes)]
    for feed in feeds:
        choose_profile(profiles, {name: array.shape for name, array in feed.items()}, feed)
    return feeds


def _random_feed(inputs: Mapping[str, Input], profile: Ranges) -> Tensors:
    """Floats are normally distributed. Integers are 1, which suits an index, a mask or a length."""
    random, feed = np.random.default_rng(0), {}
    for name, spec in inputs.items():
        if spec.on_host:
            raise InputError(f"The values of input {name!r} decide a shape. Pass them in --inputs.")
        shape = tuple(profile.shapes[name][1])
        values = random.standard_normal(shape, np.float32) if is_float(spec.dtype) else 1
        feed[name] = np.full(shape, values, spec.dtype)
    return feed


@contextmanager
def _staged_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """`numpy.savez` would need every set in memory, and can't save an array named "file"."""
    with staged_files() as stage, zipfile.ZipFile(stage(path), "w") as archive:
        yield archive


def _add_arrays(archive: zipfile.ZipFile, arrays: Tensors, prefix: str) -> None:
    for name, array in arrays.items():
        # NumPy's format has no BF16 or FP8. FP32 holds their values exactly.
        is_native = array.dtype.type.__module__ == "numpy"
        with archive.open(f"{prefix}{name}.npy", "w", force_zip64=True) as file:
            np.save(file, array if is_native else array.astype(np.float32))

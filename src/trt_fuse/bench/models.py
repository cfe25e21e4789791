"""Runs the model benchmark: checks each contestant against FP32, then times them in turns."""

import contextlib
import copy
import functools
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from cuda.core import Device, Stream

from trt_fuse.bench.model_cases import ModelCase, Variant
from trt_fuse.bench.model_report import (
    COMPILED,
    EAGER,
    FUSED,
    FUSED_AND_COMPILED,
    KernelTime,
    Standings,
    Timing,
    kernels_as_text,
)
from trt_fuse.bench.timing import Replay, medians_in_turns
from trt_fuse.errors import TrtFuseError
from trt_fuse.plugins.ops import SPECS

# Independent roundings add in quadrature. No model rounds its main path as many times as this.
_ROUNDINGS = 1024
# Fusing only takes roundings away, so the error that eager really has is a much tighter bound.
_TIMES_EAGERS_ERROR = 2

_ROUNDS = 45  # enough to resolve a difference of 1%
_WARM_UPS = 2
_PROFILED_REPLAYS = 3


@dataclass(frozen=True)
class Timer:
    stream: Stream
    # Every graph is kept: dropping one may free cuBLAS's workspace, which the others share.
    graphs: list[Any] = field(default_factory=list)

    def record(self, run: Callable[[], Any]) -> tuple[Replay, Any]:
        """Returns what replays `run`, and the output of one replay."""
        for _ in range(_WARM_UPS):  # compiling and choosing kernels can't be captured
            run()
        graph = torch.cuda.CUDAGraph()
        self.graphs.append(graph)
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            output = run()
        graph.replay()
        return graph.replay, output

    def milliseconds(self, replays: Sequence[Replay]) -> list[float]:
        return [us / 1000 for us in medians_in_turns(replays, 1, self.stream, _ROUNDS)]

    def kernels(self, replay: Replay) -> list[KernelTime]:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(_PROFILED_REPLAYS):
                replay()
            self.stream.sync()
        return [
            KernelTime(
                event.key,
                round(event.count / _PROFILED_REPLAYS),
                event.device_time_total / _PROFILED_REPLAYS / 1000,
            )
            for event in profile.key_averages()
            if event.device_type == torch.profiler.DeviceType.CUDA
        ]


@contextlib.contextmanager
def graph_timer() -> Iterator[Timer]:
    """Times CUDA graphs. Its stream is PyTorch's current one meanwhile."""
    stream = Device().create_stream()
    with torch.cuda.stream(torch.cuda.ExternalStream(int(stream.handle))):
        yield Timer(stream)
    stream.sync()


@dataclass(frozen=True)
class _Contestant:
    run: Callable[[], Any]  # holds the weights, which a graph knows only by their addresses
    replay: Replay
    error: float
    sites: Mapping[str, int]


def compete(
    case: ModelCase,
    timer: Timer,
    with_compiled: bool,
    with_fused_and_compiled: bool,
    note: Callable[[str], None],
    profile: bool = False,
) -> Iterator[Standings]:
    """Times every variant, and yields the results: before any compilation, and after each.

    With `profile` it then notes each variant's kernels.
    """
    stages = [{EAGER: case.stock, **case.fused}]
    if with_compiled:
        stages.append({COMPILED: functools.partial(_compiled, case.stock)})
    if with_fused_and_compiled:
        stages.append({FUSED_AND_COMPILED: functools.partial(_compiled, case.fused[FUSED])})

    expected = _in_fp32(case)
    contestants: dict[str, _Contestant] = {}
    failures: dict[str, str] = {}
    for stage in stages:
        for name, variant in stage.items():
            note(f"{case.name}: preparing {name}")
            try:
                contestant = _prepare(case, variant, timer, expected)
                _check(contestant, contestants.get(EAGER), case.dtype)
                contestants[name] = contestant
            except TrtFuseError as error:
                failures[name] = str(error)
            except Exception as error:  # PyTorch's compiler fails in many ways
                note(traceback.format_exc())
                failures[name] = f"{type(error).__name__}: {error}".splitlines()[0]
            if EAGER in failures:
                raise TrtFuseError(f"The stock {case.name} fails: {failures[EAGER]}")
        times = timer.milliseconds([contestant.replay for contestant in contestants.values()])
        timings = {
            name: Timing(ms, contestant.error, contestant.sites)
            for (name, contestant), ms in zip(contestants.items(), times, strict=True)
        }
        yield Standings(case.name, case.description, timings, dict(failures), case.targets)
    if profile:
        for name, contestant in contestants.items():
            note(kernels_as_text(f"{case.name}, {name}", timer.kernels(contestant.replay)))


def _compiled(variant: Variant) -> tuple[Any, Mapping[str, int]]:
    model, sites = variant()
    return torch.compile(model, dynamic=False), sites


def _in_fp32(case: ModelCase) -> Any:
    """Runs the stock model in FP32, without TF32, on the same rounded weights and inputs."""
    inputs = [x.float() if x.is_floating_point() else x for x in case.inputs]
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return case.call(copy.deepcopy(case.model).float(), *inputs)


def _prepare(case: ModelCase, variant: Variant, timer: Timer, expected: Any) -> _Contestant:
    model, sites = variant()
    run = functools.partial(case.call, model, *case.inputs)
    with torch.no_grad():
        replay, output = timer.record(run)
    if output.shape != expected.shape:
        raise TrtFuseError(f"its output is {tuple(output.shape)}, not {tuple(expected.shape)}.")
    # Relative to the spread, not the size: random weights make each loss about log(vocabulary).
    error = (output.float() - expected).square().mean().sqrt() / expected.std()
    return _Contestant(run, replay, float(error), sites)


def _check(contestant: _Contestant, eager: _Contestant | None, dtype: torch.dtype) -> None:
    largest = math.sqrt(_ROUNDINGS) * torch.finfo(dtype).eps / 2
    allowed = min(largest, _TIMES_EAGERS_ERROR * eager.error) if eager else largest
    # A lossy op may cost the whole model what it may cost one site.
    losses = [SPECS[name].error_limit or 0 for name in contestant.sites if name in SPECS]
    allowed = math.hypot(allowed, *losses)
    if not contestant.error <= allowed:
        raise TrtFuseError(
            f"its output is off by {contestant.error:.3%}, and rounding accounts for {allowed:.3%}."
        )

"""The model benchmark's results, as text and as JSON."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass

from trt_fuse.bench.markdown import markdown_table

EAGER, COMPILED = "eager", "torch.compile"
FUSED, FUSED_AND_COMPILED = "trt-fuse", "trt-fuse + torch.compile"
LOSSY = "trt-fuse, 8-bit attention"
CAVEAT = "These are PyTorch timings, not TensorRT's."

# For a variant and a peer, how many times as fast as the peer the variant should be.
Targets = Mapping[tuple[str, str], float]

_FORMAT_VERSION = 1
_KERNELS_SHOWN, _NAME_WIDTH = 30, 150
_VERDICTS = {True: "met", False: "missed", None: "not measured"}


@dataclass(frozen=True)
class KernelTime:
    name: str
    launches: int
    ms: float  # of all its launches


@dataclass(frozen=True)
class Timing:
    ms: float
    error: float  # against FP32, as a share of the output's standard deviation
    sites: Mapping[str, int]  # that each fusion took


@dataclass(frozen=True)
class Standings:
    """The contestants that were timed together, and why any other was not."""

    model: str
    description: str
    timings: Mapping[str, Timing]
    failures: Mapping[str, str]
    targets: Targets

    def speedup(self, name: str, over: str) -> float | None:
        if name not in self.timings or over not in self.timings:
            return None
        return self.timings[over].ms / self.timings[name].ms

    def meets_target(self, name: str, over: str) -> bool | None:
        speedup = self.speedup(name, over)
        return None if speedup is None else speedup >= self.targets[name, over]


def as_text(standings: Standings) -> str:
    peers = [name for name in (EAGER, COMPILED) if name in standings.timings]
    rows = [["In PyTorch", "ms", *(f"Times {peer}" for peer in peers), "Error", "Sites"]]
    for name, timing in standings.timings.items():
        speedups = [f"{standings.speedup(name, peer):.3f}" for peer in peers]
        sites = ", ".join(f"{count} {fusion}" for fusion, count in timing.sites.items())
        rows.append([name, f"{timing.ms:.3f}", *speedups, f"{timing.error:.3%}", sites])
    notes = [f"Not timed: {name}: {reason}" for name, reason in standings.failures.items()]
    for (name, peer), least in standings.targets.items():
        verdict = _VERDICTS[standings.meets_target(name, peer)]
        notes.append(f"Target: {name} at {least:g} times the speed of {peer}: {verdict}")
    parts = [f"{standings.model}: {standings.description}", markdown_table(rows), "\n".join(notes)]
    return "\n\n".join(filter(None, parts))


def kernels_as_text(title: str, kernels: Iterable[KernelTime]) -> str:
    ranked = sorted(kernels, key=lambda kernel: -kernel.ms)
    shown, rest = ranked[:_KERNELS_SHOWN], ranked[_KERNELS_SHOWN:]
    shown += [_total(f"{len(rest)} others", rest)] * bool(rest) + [_total("in all", ranked)]
    lines = [f"{k.ms:9.3f} {k.launches:8}  {k.name[:_NAME_WIDTH]}" for k in shown]
    return "\n".join([f"\n{'ms':>9} launches  Kernels of {title}", *lines])


def _total(name: str, kernels: list[KernelTime]) -> KernelTime:
    return KernelTime(name, sum(k.launches for k in kernels), sum(k.ms for k in kernels))


def as_json(results: Iterable[Standings], device: str, torch: str, commit: str | None) -> str:
    models = [
        {
            "model": s.model,
            "description": s.description,
            "timings": {name: asdict(timing) for name, timing in s.timings.items()},
            "failures": s.failures,
            "targets": [
                {
                    "variant": name,
                    "over": peer,
                    "least": least,
                    "speedup": s.speedup(name, peer),
                    "met": s.meets_target(name, peer),
                }
                for (name, peer), least in s.targets.items()
            ],
        }
        for s in results
    ]
    run = {
        "format_version": _FORMAT_VERSION,
        "runtime": f"PyTorch {torch}",
        "device": device,
        "commit": commit,
        "models": models,
    }
    return json.dumps(run, indent=1) + "\n"

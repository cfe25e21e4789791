"""Builds a plan from a serialized model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trt_fuse.builder.common.backends import Backend
from trt_fuse.builder.common.child import JobFailed, Progress, no_progress
from trt_fuse.builder.common.tensorrt_log import plain_messages
from trt_fuse.builder.options import BuildOptions
from trt_fuse.builder.trt.attention import allow_unfused_attention
from trt_fuse.builder.trt.config import create_config
from trt_fuse.builder.trt.load_backend import import_tensorrt
from trt_fuse.builder.trt.logger import logger_of
from trt_fuse.builder.trt.parse import Parsed, Refused, parse, require_plugin_layers
from trt_fuse.builder.trt.phases import FirstStepOnly, progress_monitor
from trt_fuse.builder.trt.profiles import Range, Ranges
from trt_fuse.errors import InputError, on_write_error

_NUMPY_NAMES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "FP4": "float4_e2m1fn",
    "E8M0": "float8_e8m0fnu",
}
_ENDS = {"min": 0, "max": 2}  # their places in a Range
# TensorRT only warns of these, and writes an engine that fails at those shapes.
_CANNOT_RUN = re.compile(r"values are not self-consistent|^(?!.*[Tt]actic).*volume exceeds")
_PROFILE_END = re.compile(r"Profile k(MIN|OPT|MAX) values are not self-consistent\. ")


@dataclass(frozen=True)
class Binding:
    """An input or output, as TensorRT sees it."""

    name: str
    is_input: bool
    dtype: str
    shape: Sequence[int]  # -1 where the model leaves a size open
    is_shape_tensor: bool  # an input whose values decide a shape


@dataclass(frozen=True)
class PlanInfo:
    """What a build found out, besides the plan that it wrote."""

    tensorrt_version: str
    plugin_layers: list[str]
    timing_cache: bytes
    bindings: list[Binding]
    warnings: tuple[str, ...] = ()  # for the user: TensorRT's own, and types that it changed


@dataclass(frozen=True)
class BuildJob:
    """Parses a model, builds it strongly typed and writes the plan."""

    backend: Backend
    model: bytes
    data_folder: Path
    plugin_nodes: Sequence[str]
    profiles: Sequence[Ranges]
    timing_cache: bytes
    plan: Path
    options: BuildOptions = field(default_factory=BuildOptions)
    is_rehearsal: bool = False  # stops the build after its first seconds

    def __call__(self, progress: Progress) -> PlanInfo:
        trt, parsed, plugin_layers = self._parse(progress)
        bindings = _bindings(parsed.network)
        if self.is_rehearsal:
            self._rehearse(trt, parsed)
            return PlanInfo(str(trt.__version__), plugin_layers, self.timing_cache, bindings)
        config = self._config(trt, parsed, progress_monitor(trt, progress))
        cache = self._attach_timing_cache(config)
        plan = parsed.builder.build_serialized_network(parsed.network, config)
        if plan is None:  # TensorRT has logged why
            raise JobFailed()
        warnings = plain_messages(logger_of(trt).warnings)
        if faults := [warning for warning in warnings if _CANNOT_RUN.search(warning)]:
            raise JobFailed("\n".join(_PROFILE_END.sub(_spell_end, fault) for fault in faults))
        progress("Writing the engine", None)
        with on_write_error("the engine"):
            self.plan.write_bytes(plan)
        quoted = tuple(f"{self.backend.title} warns: {warning}." for warning in warnings)
        timings = bytes(cache.serialize())
        return PlanInfo(str(trt.__version__), plugin_layers, timings, bindings, quoted)

    def _rehearse(self, trt: Any, parsed: Parsed) -> None:
        """Starts the build and cancels it after its first step, to find errors early.

        It does so again for only the min shapes, and for only the max shapes. A full build
        finds that those can't run only after it has timed every tactic.
        """
        ranges = [r for each in self.profiles for r in self._ranges(parsed.network, each).values()]
        is_ranged = any(low != high for low, _, high in ranges)
        for end in (None, *_ENDS) if is_ranged else (None,):
            monitor = progress_monitor(trt, no_progress, FirstStepOnly)
            config = self._config(trt, parsed, monitor, end)
            self._attach_timing_cache(config)
            plan = parsed.builder.build_serialized_network(parsed.network, config)
            if plan is None and not monitor.has_cancelled:
                raise JobFailed()

    def _parse(self, progress: Progress) -> tuple[Any, Parsed, list[str]]:
        """Returns TensorRT's module, the network, and the names of our plugin layers in it."""
        title = self.backend.title
        progress(f"Loading {title}", None)
        trt = import_tensorrt(self.backend)
        progress("Parsing the model", None)
        parsed = parse(trt, trt.Builder(logger_of(trt)), self.model, self.data_folder)
        for error in parsed.errors:
            if error.node in self.plugin_nodes:  # not the model's fault
                raise JobFailed(f"{title} rejects the plugin node {error.node!r}")
        if parsed.errors:
            raise Refused(parsed.errors)
        allow_unfused_attention(trt, parsed.network)
        layers = map(parsed.network.get_layer, range(parsed.network.num_layers))
        plugins = [layer.name for layer in layers if layer.type == trt.LayerType.PLUGIN_V3]
        return trt, parsed, require_plugin_layers(self.plugin_nodes, plugins, title)

    def _config(self, trt: Any, parsed: Parsed, monitor: Any, end: str | None = None) -> Any:
        """Returns the builder config, for the profiles or for only their min or max `end`."""
        profiles = [self._ranges(parsed.network, profile) for profile in self.profiles]
        if end is not None:
            at = _ENDS[end]
            profiles = [{name: (r[at], r[at], r[at]) for name, r in p.items()} for p in profiles]
        config = create_config(trt, self.backend, parsed, profiles, self.options)
        config.progress_monitor = monitor
        return config

    @staticmethod
    def _ranges(network: Any, profile: Ranges) -> dict[str, Range]:
        """Returns each input's range of shapes, or of values if those decide a shape."""
        ranges = {}
        for tensor in map(network.get_input, range(network.num_inputs)):
            if tensor.name not in profile.shapes:  # the parser has put "__" before it
                raise InputError(
                    f"{tensor.name.removeprefix('__')!r} is both an input and an output, and an "
                    "engine can't give two tensors one name. Export the model with an Identity "
                    "between them, or without that output."
                )
            known = profile.values if tensor.is_shape_tensor else profile.shapes
            ranges[tensor.name] = known.get(tensor.name)
        if unknown := [name for name, sizes in ranges.items() if sizes is None]:
            raise Refused((), unknown)
        return {name: sizes for name, sizes in ranges.items() if sizes is not None}

    def _attach_timing_cache(self, config: Any) -> Any:
        # TensorRT takes any bytes for an empty cache, and the user's file would then be replaced.
        magic = bytes(config.create_timing_cache(b"").serialize())[:4]
        if self.timing_cache and not self.timing_cache.startswith(magic):
            raise InputError(
                f"--timing-cache names a file that is not a timing cache of {self.backend.title}. "
                "Pass a cache, or a path where there is no file yet."
            )
        cache = config.create_timing_cache(self.timing_cache)
        if cache is None or not config.set_timing_cache(cache, ignore_mismatch=False):
            raise InputError(
                "--timing-cache names a cache from another GPU or version of "
                f"{self.backend.title}. Delete it, or pass another path."
            )
        return cache


def numpy_name(dtype: Any) -> str:
    """Returns what NumPy, with ml_dtypes, calls one of TensorRT's DataTypes."""
    return _NUMPY_NAMES.get(dtype.name, str(dtype.name).lower())


def _spell_end(match: re.Match[str]) -> str:
    return f"It can't run at the profile's {match[1].lower()} shapes: "


def _bindings(network: Any) -> list[Binding]:
    tensors = [(network.get_input(i), True) for i in range(network.num_inputs)]
    tensors += [(network.get_output(i), False) for i in range(network.num_outputs)]
    return [
        Binding(t.name, given, numpy_name(t.dtype), list(t.shape), given and t.is_shape_tensor)
        for t, given in tensors
    ]

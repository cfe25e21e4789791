"""Builds a plan from a serialized model."""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trt_fuse.builder.backends import Backend
from trt_fuse.builder.child import Progress
from trt_fuse.builder.tensorrt_jobs.load_backend import import_tensorrt
from trt_fuse.builder.tensorrt_jobs.parse import parser_refusal, require_plugin_layers
from trt_fuse.builder.tensorrt_jobs.phases import progress_monitor
from trt_fuse.errors import InputError, TrtFuseError

Range = tuple[Sequence[int], Sequence[int], Sequence[int]]  # min, opt, max
_NUMPY_NAMES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class Binding:
    """An input or output, as TensorRT sees it."""

    name: str
    is_input: bool
    dtype: str
    shape: Sequence[int]  # -1 where the model leaves a size open
    is_shape_tensor: bool  # an input whose values decide a shape


@dataclass(frozen=True)
class Built:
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
    shapes: Mapping[str, Range]
    values: Mapping[str, Range]  # for the inputs that TensorRT finds to be shape tensors
    timing_cache: bytes
    plan: Path
    fusible: Mapping[str, str] = field(default_factory=dict)  # see `parser_refusal`

    def __call__(self, progress: Progress) -> Built:
        progress(f"Loading {self.backend.title}", None)
        trt = import_tensorrt(self.backend)
        from polygraphy.backend import trt as polygraphy

        builder, network = polygraphy.create_network(strongly_typed=True)
        progress("Parsing the model", None)
        # The parser owns the weights, so it must outlive the build.
        parser = trt.OnnxParser(network, polygraphy.get_trt_logger())
        plugin_layers = self._parse(trt, parser, network)
        bindings = _bindings(network)

        monitor = progress_monitor(trt, progress)
        # Polygraphy turns TF32 off, which would make the engine slower than stock TensorRT's.
        config = polygraphy.CreateConfig(
            profiles=[self._profile(polygraphy.Profile(), network)],
            tf32=True,
            progress_monitor=monitor,
        )(builder, network)
        cache = self._attach_timing_cache(config)
        plan = polygraphy.engine_bytes_from_network((builder, network), config)
        progress("Writing the engine", None)
        try:
            self.plan.write_bytes(plan)
        except OSError as error:
            raise TrtFuseError(
                f"Cannot write the engine: {error.strerror}. Free some space or write elsewhere."
            ) from None
        return Built(str(trt.__version__), plugin_layers, bytes(cache.serialize()), bindings)

    def _parse(self, trt: Any, parser: Any, network: Any) -> list[str]:
        """Fills `network`, and returns the names of our plugin layers in it."""
        # The path only locates the external data, which therefore needn't be copied.
        if not parser.parse(self.model, str(self.data_folder / "model.onnx")) or parser.num_errors:
            raise parser_refusal(
                parser,
                self.backend.title,
                self.plugin_nodes,
                self.fusible,
                self.backend.takes_plugins,
            )
        layers = map(network.get_layer, range(network.num_layers))
        plugins = [layer.name for layer in layers if layer.type == trt.LayerType.PLUGIN_V3]
        return require_plugin_layers(self.plugin_nodes, plugins, self.backend.title)

    def _profile(self, profile: Any, network: Any) -> Any:
        for tensor in map(network.get_input, range(network.num_inputs)):
            if tensor.name not in self.shapes:  # the parser has put "__" before it
                raise InputError(
                    f"{tensor.name.removeprefix('__')!r} is both an input and an output, and an "
                    "engine can't give two tensors one name. Export the model with an Identity "
                    "between them, or without that output."
                )
            ranges = self.values if tensor.is_shape_tensor else self.shapes
            if tensor.name not in ranges:
                raise InputError(
                    f"The values of input {tensor.name!r} decide a shape, so TensorRT needs their "
                    "range. Pass --inputs with examples that hold its smallest and largest values."
                )
            profile.add(glob.escape(tensor.name), *ranges[tensor.name])  # keys are patterns
        return profile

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


def _bindings(network: Any) -> list[Binding]:
    tensors = [(network.get_input(i), True) for i in range(network.num_inputs)]
    tensors += [(network.get_output(i), False) for i in range(network.num_outputs)]
    return [
        Binding(
            tensor.name,
            is_input,
            _NUMPY_NAMES.get(tensor.dtype.name, tensor.dtype.name.lower()),
            list(tensor.shape),
            is_input and tensor.is_shape_tensor,
        )
        for tensor, is_input in tensors
    ]

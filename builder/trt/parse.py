"""Runs TensorRT's ONNX parser, and counts the plugin layers that it made."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trt_fuse.builder.common.backends import Backend
from trt_fuse.builder.common.child import Progress
from trt_fuse.builder.common.tensorrt_log import plain
from trt_fuse.builder.trt.load_backend import import_tensorrt
from trt_fuse.builder.trt.logger import logger_of
from trt_fuse.errors import InputError, TrtFuseError

_WITHOUT_PLUGINS = "Run `trt-fuse doctor`, or build with --fusions none."
_NO_PLUGIN = re.compile(r"plugin.* not found", re.IGNORECASE)


@dataclass(frozen=True)
class ParserError:
    description: str  # as TensorRT gives it
    op: str = ""  # empty, like `node`, if the parser doesn't say
    node: str = ""
    lacks_op: bool = False
    is_about_attribute: bool = False


@dataclass(frozen=True)
class Parsed:
    builder: Any
    network: Any
    parser: Any  # owns the weights, so it must outlive the build
    errors: list[ParserError]


class Refused(InputError):
    """The parser refused the model, or the shape tensors in `unranged` have no range of values."""

    def __init__(self, errors: Sequence[ParserError], unranged: Sequence[str] = ()) -> None:
        super().__init__(errors, unranged)
        self.errors, self.unranged = errors, unranged


def parse(trt: Any, builder: Any, model: bytes, data_folder: Path) -> Parsed:
    """Parses `model` into a strongly typed network."""
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger_of(trt))
    logged = logger_of(trt).errors
    logged.clear()
    # The path only locates the external data, which therefore needn't be copied.
    succeeded = parser.parse(model, bytes(data_folder / "model.onnx"))
    errors = [_error(trt, parser, parser.get_error(index)) for index in range(parser.num_errors)]
    return Parsed(builder, network, parser, errors or [ParserError("")] * (not succeeded))


def first_errors(
    backend: Backend, models: Sequence[bytes], data_folder: Path, progress: Progress
) -> list[ParserError | None]:
    """A job that returns the parser's first error for each model, if it has one."""
    trt = import_tensorrt(backend)
    builder = trt.Builder(logger_of(trt))
    return [next(iter(parse(trt, builder, model, data_folder).errors), None) for model in models]


def _error(trt: Any, parser: Any, error: Any) -> ParserError:
    op = error.node_operator()
    try:
        description = error.desc()
    except UnicodeDecodeError as undecoded:  # it quotes a path that isn't UTF-8
        description = undecoded.object.decode(errors="replace")
    if not plain(description):  # a layer that refuses its arguments only logs why
        causes = (line for line in logger_of(trt).errors if "Error Code" in line and plain(line))
        description = "\n".join([description, *causes])
    # Some operators are imported as NVIDIA's plugins, which the backend may lack.
    lacks_op = bool(op and (not parser.supports_operator(op) or _NO_PLUGIN.search(description)))
    is_about_attribute = error.code() == trt.ErrorCode.UNSUPPORTED_NODE_ATTR
    return ParserError(description, op, error.node_name(), lacks_op, is_about_attribute)


def require_plugin_layers(
    plugin_nodes: Sequence[str], plugin_layers: Sequence[str], title: str
) -> list[str]:
    """Returns our layers among `plugin_layers`, which may include some of NVIDIA's own."""
    names = set(plugin_nodes)
    # The parser gives a layer its node's name, with a number if that name is taken.
    ours = [layer for layer in plugin_layers if {layer, re.sub(r"_\d+$", "", layer)} & names]
    if len(ours) != len(plugin_nodes):
        raise TrtFuseError(
            f"The model has {len(plugin_nodes)} fused nodes, but {title} made {len(ours)} "
            f"plugin layers of them. {_WITHOUT_PLUGINS}"
        )
    return ours

"""Explains the ONNX parser's refusals, and counts the plugin layers that it made."""

import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from trt_fuse.builder.child import NO_DRIVER_NOISE, without_source_location
from trt_fuse.errors import InputError, TrtFuseError

_WITHOUT_PLUGINS = "Run `trt-fuse doctor`, or build with --fusions none."
_AS_A_GROUP = " Or pass --fusions all; `trt-fuse fuse` says why a node is not fused."
_WITH_TENSORRT = " Or pass --backend tensorrt, which runs it as a plugin."


def parser_refusal(
    parser: Any,
    title: str,
    plugin_nodes: Sequence[str],
    fusible: Mapping[str, str] = MappingProxyType({}),
    takes_plugins: bool = True,
) -> TrtFuseError:
    """A fault in the model is bad input. A plugin that is refused is a failure of ours.

    `fusible` maps the ops that a pointwise group can stand for to a node of the user's model.
    """
    errors = [parser.get_error(index) for index in range(parser.num_errors)]
    if not errors:
        return InputError(f"{title} cannot parse the model. Export it again.")
    for error in errors:
        if error.node_name() in plugin_nodes:
            return TrtFuseError(
                f"{title} rejects the plugin node {error.node_name()!r}: {_cause(error)}. "
                f"{_WITHOUT_PLUGINS}"
            )
    lacking = {
        error.node_operator(): error.node_name()
        for error in reversed(errors)
        if error.node_operator() and not parser.supports_operator(error.node_operator())
    }
    if lacking:
        ops = ", ".join(_spell_node(op, fusible.get(op, lacking[op])) for op in sorted(lacking))
        as_a_plugin = _AS_A_GROUP if takes_plugins else _WITH_TENSORRT
        otherwise = as_a_plugin if lacking.keys() <= fusible.keys() else ""
        return InputError(
            f"{title} has no operator {ops}. Export the model without it, or write that "
            f"step in operators that TensorRT supports.{otherwise}"
        )
    first = errors[0]
    where = _spell_node(first.node_operator(), first.node_name()) or "the model"
    return InputError(
        f"{title} cannot import {where}: {_cause(first)}. "
        "Change that part of the model and export it again."
    )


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


def _spell_node(op: str, name: str) -> str:
    return f"{op} (node {name!r})" if name else op


def _cause(parser_error: Any) -> str:
    lines = [line for line in parser_error.desc().splitlines() if NO_DRIVER_NOISE not in line]
    return without_source_location(" ".join(lines)).rstrip(". ")

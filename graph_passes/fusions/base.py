"""What a fusion provides: a matcher, a rewrite for each site, and its op's definition."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from trt_fuse.graph_passes.ir.graph import (
    DOMAIN,
    Fault,
    FunctionId,
    Graph,
    Node,
    TensorType,
    Value,
    id_of,
    require,
)
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.site import Decline, Site

VERSION = 1  # of the domain's opset, and of every plugin
OLDEST_OPSET = 11


@dataclass(frozen=True)
class Fusion:
    name: str
    op: str
    # Every attribute of the op, with its type.
    attributes: Mapping[str, type]
    match: Callable[[Graph], Iterable[Site | Decline]]
    # Raises Fault if the plugin would refuse the node, else returns its outputs' types.
    output_types: Callable[[Node], list[TensorType]]
    # Writes the node in standard ONNX and returns its outputs.
    define: Callable[[Writer, Node], list[Value]]
    # Of a user's op: what a node that calls it by name computes.
    function: onnx.FunctionProto | None = None
    # A fusion that does part of this one's work, and has only the sites that this one doesn't.
    supersedes: str | None = None

    def check(self, node: Node) -> list[TensorType]:
        if (version := node.attrs.get("plugin_version", str(VERSION))) != str(VERSION):
            raise Fault(f"its plugin_version is {version!r}, and this release knows {VERSION}")
        for name, kind in self.attributes.items():
            require(isinstance(node.attrs.get(name), kind), f"{kind.__name__} attribute {name!r}")
        types = self.output_types(node)
        require(len(node.outputs) == len(types), f"{len(types)} output(s) with these attributes")
        return types


def functions_of(fusions: Sequence[Fusion]) -> dict[FunctionId, onnx.FunctionProto]:
    """The earlier fusion wins a name."""
    return {id_of(f.function): f.function for f in reversed(fusions) if f.function is not None}


def add_plugin(
    writer: Writer, op: str, inputs: Sequence[Value], outputs: int, **attrs: Any
) -> Node:
    identity = {"plugin_namespace": DOMAIN, "plugin_version": str(VERSION)}
    return writer.node(op, inputs, outputs, DOMAIN, **attrs, **identity)


def require_flags(node: Node, *names: str) -> None:
    for name in names:
        require(node.attrs[name] in (0, 1), f"{name} to be 0 or 1")


def require_choice(node: Node, name: str, choices: Sequence[str]) -> None:
    given = node.attrs[name]
    require(given in choices, f"{name} to be {' or '.join(choices)}, not {given!r}")

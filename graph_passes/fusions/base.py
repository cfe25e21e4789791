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
from trt_fuse.plugins.spec import OpSpec

VERSION = 1  # of the domain's opset, and of every plugin
OLDEST_OPSET = 11

Matcher = Callable[[Graph], Iterable[Site | Decline]]


@dataclass(frozen=True)
class Fusion:
    """Finds the sites of one plugin op, and knows the op's types and its meaning."""

    name: str
    op: str
    # Every attribute of the op, with its type.
    attributes: Mapping[str, type]
    match: Matcher
    # Raises Fault if the plugin would refuse the node, else returns its outputs' types.
    output_types: Callable[[Node], list[TensorType]]
    # Writes the node in standard ONNX and returns its outputs.
    define: Callable[[Writer, Node], list[Value]]
    # The definition of a user's op, which is also the meaning of a node that calls it by name.
    function: onnx.FunctionProto | None = None
    # The fusions that do part of this one's work. They lose the sites that overlap its own.
    supersedes: tuple[str, ...] = ()
    # Whether it changes results by more than rounding, so that only its name may choose it.
    lossy: bool = False

    def check(self, node: Node) -> list[TensorType]:
        """Returns the types of a plugin node's outputs. Raises Fault if the node is invalid."""
        if (version := node.attrs.get("plugin_version", str(VERSION))) != str(VERSION):
            raise Fault(f"its plugin_version is {version!r}, and this release knows {VERSION}")
        for name, kind in self.attributes.items():
            require(isinstance(node.attrs.get(name), kind), f"{kind.__name__} attribute {name!r}")
        types = self.output_types(node)
        require(len(node.outputs) == len(types), f"{len(types)} output(s) with these attributes")
        return types


def plugin_fusion(
    spec: OpSpec,
    match: Matcher,
    output_types: Callable[[Node], list[TensorType]],
    define: Callable[[Writer, Node], list[Value]],
    *,
    supersedes: tuple[str, ...] = (),
) -> Fusion:
    """Returns the fusion of a built-in op. `output_types` sees only attributes that suit `spec`."""

    def checked_types(node: Node) -> list[TensorType]:
        for name, attribute in spec.attributes.items():
            given = node.attrs[name]
            need = f"{name} to be {attribute.requirement}, not {given!r}"
            require(attribute.accepts(given), need)
        return output_types(node)

    kinds = {name: type(default) for name, default in spec.defaults.items()}
    lossy = spec.error_limit is not None
    return Fusion(
        spec.name, spec.plugin, kinds, match, checked_types, define, None, supersedes, lossy
    )


def functions_of(fusions: Sequence[Fusion]) -> dict[FunctionId, onnx.FunctionProto]:
    """Returns the users' definitions by name. Of two with one name, the earlier is kept."""
    return {id_of(f.function): f.function for f in reversed(fusions) if f.function is not None}


def add_plugin(
    writer: Writer, op: str, inputs: Sequence[Value], outputs: int = 1, **attrs: Any
) -> Node:
    """Adds a plugin node, with the attributes by which TensorRT's parser finds its creator."""
    identity = {"plugin_namespace": DOMAIN, "plugin_version": str(VERSION)}
    return writer.node(op, inputs, outputs, DOMAIN, **attrs, **identity)

"""Fuses a model at all of its sites or at chosen ones, and names each so that it can be chosen."""

import dataclasses
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from trt_fuse import graph_passes
from trt_fuse.graph_passes import Skipped
from trt_fuse.graph_passes.fusions.base import Fusion
from trt_fuse.graph_passes.fusions.registry import ALL
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir.graph import Graph, Node
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.site import Decline, Site

OFFERED = {fusion.name: fusion for fusion in ALL}

# An entry of config.yaml: a site's inputs and outputs in the unfused model, and its attributes.
Instance = dict[str, Any]
SITE = "site"  # the attribute that says which site an instance is


class SiteId(NamedTuple):
    """Identifies a site by its result's name, which fusing its neighbours doesn't change."""

    fusion: str
    result: str


@dataclass(frozen=True)
class FusedModel:
    model: Model
    sites: dict[SiteId, Instance]
    skipped: tuple[Skipped, ...]


def fuse_sites(
    model: Model, chosen: Container[SiteId] | None = None, without: Container[str] = ()
) -> FusedModel:
    """Fuses the `chosen` sites, or all. The other sites' nodes count as outside readers.

    `without` names fusions to leave out altogether.
    """
    sites: dict[SiteId, Instance] = {}

    def recorded(site: Site, site_id: SiteId, fusion: Fusion) -> Site:
        def rewrite(writer: Writer, with_optional: bool) -> Node:
            plugin = site.rewrite(writer, with_optional)
            own = {name: value for name, value in plugin.attrs.items() if name in fusion.attributes}
            sites[site_id] = {
                "inputs": [value.name for value in site.inputs],
                "outputs": [v.name for v in (*site.outputs, *site.optional[:with_optional])],
                "attributes": {SITE: site_id.result, **own},
            }
            return plugin

        return dataclasses.replace(site, rewrite=rewrite)

    def restricted(fusion: Fusion) -> Fusion:
        def match(graph: Graph) -> Iterator[Site | Decline]:
            for found in fusion.match(graph):
                if isinstance(found, Decline):
                    yield found
                    continue
                site_id = SiteId(fusion.name, _scope(graph) + found.outputs[0].name)
                if chosen is None or site_id in chosen:
                    yield recorded(found, site_id, fusion)

        return dataclasses.replace(fusion, match=match)

    fusions = [restricted(fusion) for name, fusion in OFFERED.items() if name not in without]
    fused, report = graph_passes.fuse(model, (), fusions)
    return FusedModel(fused, sites, report.skipped)


def _scope(graph: Graph) -> str:
    """The branches of an If may use the same names."""
    return "" if graph.parent is None else f"{_scope(graph.parent)}{graph.proto.name}/"

"""The three functions that `polygraphy plugin` asks of a pattern.py, for any of our fusions."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_graphsurgeon as gs
from polygraphy.logger import G_LOGGER, LogMode

from trt_fuse import graph_passes
from trt_fuse.builder.polygraphy_plugins.live_graph import LiveGraph, before_next_use, model_of
from trt_fuse.builder.polygraphy_plugins.sites import OFFERED, SITE, Instance, SiteId, fuse_sites
from trt_fuse.errors import InputError, TrtFuseError
from trt_fuse.graph_passes.io.model_io import Model

_REMEDY = "Run `polygraphy plugin match` on this model again, and only delete from what it writes."


class Pattern:
    def __init__(self, fusion: str) -> None:
        self._fusion = OFFERED[fusion]

    def get_plugin_metadata(self) -> dict[str, str]:
        return {"name": self._fusion.name, "op": self._fusion.op}

    def get_matching_subgraphs(self, graph: gs.Graph) -> list[Instance]:
        with _as_polygraphy_errors():
            listing = _Listing(model_of(graph), graph)
        for site in listing.skipped:
            if site.fusion == self._fusion.name:
                G_LOGGER.info(f"{site.fusion} skips node {site.node!r}: {site.reason}")
        return [
            instance
            for site_id, instance in listing.instances.items()
            if site_id.fusion == self._fusion.name
        ]

    def replace_with_plugin(
        self,
        graph: gs.Graph,
        input_tensors: Sequence[gs.Tensor],
        output_tensors: Sequence[gs.Tensor],
        attrs: Mapping[str, Any] | None = None,
        op: str | None = None,
    ) -> bool:
        attributes = attrs if isinstance(attrs, Mapping) else {}
        instance = {
            "inputs": [tensor.name for tensor in input_tensors],
            "outputs": [tensor.name for tensor in output_tensors],
            "attributes": attributes,
        }
        with _as_polygraphy_errors():
            if op not in (None, self._fusion.op):
                raise InputError(
                    f"The op of {self._fusion.name} is {self._fusion.op}, not {op}. {_REMEDY}"
                )
            site_id = SiteId(self._fusion.name, str(attributes.get(SITE)))
            _Replacement.of(graph).choose(site_id, instance)
        return True


class _Listing:
    """Every site that `trt-fuse fuse` would fuse, and those that take over if one is left out."""

    def __init__(self, model: Model, graph: gs.Graph) -> None:
        self.repaired, warnings = graph_passes.repair(model)
        for warning in warnings:
            G_LOGGER.warning(warning, mode=LogMode.ONCE)
        fused = fuse_sites(self.repaired)
        self.skipped = fused.skipped
        self.instances = dict(fused.sites)
        if larger := {site.fusion for site in fused.sites if OFFERED[site.fusion].supersedes}:
            self.instances = fuse_sites(self.repaired, without=larger).sites | fused.sites
        # Polygraphy looks these up, and doesn't see into functions, branches or loops.
        visible = graph.tensors()
        for instance in self.instances.values():
            for side in ("inputs", "outputs"):
                instance[side] = [name for name in instance[side] if name in visible]


class _Replacement:
    """Gathers the sites of one `replace`, and fuses them together when the graph is next used.

    Polygraphy hands them over one by one and never says which is the last. Yet the guards must
    judge them as a set, and a pass for each would take time quadratic in the model's size.
    """

    def __init__(self, graph: gs.Graph) -> None:
        self._graph = graph
        self._live = LiveGraph(graph)
        self._listing = _Listing(self._live.original, graph)
        self._chosen: set[SiteId] = set()
        self._is_pending = False

    @classmethod
    def of(cls, graph: gs.Graph) -> "_Replacement":
        state = object.__getattribute__(graph, "__dict__")  # which doesn't count as a use
        if __name__ not in state:
            state[__name__] = cls(graph)
        replacement: _Replacement = state[__name__]
        return replacement

    def choose(self, site_id: SiteId, instance: Instance) -> None:
        found = self._listing.instances.get(site_id)
        name = f"{site_id.fusion} site {site_id.result!r}"
        if found is None:
            raise InputError(f"The model has no {name}. {_REMEDY}")
        for part, given in instance.items():
            if given != found[part]:
                raise InputError(f"The {part} of {name} are {found[part]}, not {given}. {_REMEDY}")
        self._chosen.add(site_id)
        if not self._is_pending:
            self._is_pending = True
            before_next_use(self._graph, self._fuse)

    def _fuse(self) -> None:
        self._is_pending = False
        with _as_polygraphy_errors():
            fused = fuse_sites(self._listing.repaired, self._chosen)
        superseded = {
            (name, result) for fusion, result in fused.sites for name in OFFERED[fusion].supersedes
        }
        for fusion, result in sorted(self._chosen - fused.sites.keys() - superseded):
            G_LOGGER.warning(
                f"The {fusion} site {result!r} stays unfused: it shares nodes with a site that "
                "the config leaves out.",
                mode=LogMode.ONCE,
            )
        self._live.update(fused.model.proto)


@contextmanager
def _as_polygraphy_errors() -> Iterator[None]:
    """Polygraphy shows a traceback for any exception but its own."""
    try:
        yield
    except TrtFuseError as error:
        G_LOGGER.critical(str(error))

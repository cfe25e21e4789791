"""Declines the sites whose fusion would lose a tensor that is still read, or create a cycle."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.match.site import Decline, Site


@dataclass(frozen=True)
class Verdict:
    """How an accepted site is to be rewritten."""

    with_optional_output: bool
    # Nodes up to this position must not come to depend on the plugin.
    inputs_ready_after: int


def judge(graph: Graph, sites: list[Site]) -> dict[Site, Verdict | Decline]:
    """Accepts or declines each site. Of two that compute the same tensor, the earlier wins."""
    declined: dict[Site, Decline] = {}
    claimed: set[Value] = set()
    for site in sites:
        if claimed.isdisjoint(site.outputs):
            claimed.update(site.outputs)
        else:
            declined[site] = overlap(site)

    readers = _OutsideReaders([site for site in sites if site not in declined])
    latest = _latest_moves(graph, sites)
    ready = {site: max(latest.get(value, -1) for value in site.inputs) for site in sites}
    cyclic = {site for site in sites if site.optional and ready[site] >= latest[site.optional[0]]}
    pending = deque(sites)
    while pending:
        site = pending.popleft()
        if site not in declined and (decline := _find_decline(site, readers, site in cyclic)):
            declined[site] = decline
            pending.extend(readers.release(site))  # its nodes stay, as outside readers of others

    providers: dict[Value, Site] = {}
    for site in sites:
        if site not in declined and any(map(readers.of, site.optional)):
            providers.setdefault(site.optional[0], site)
    providing = set(providers.values())
    return {site: declined.get(site) or Verdict(site in providing, ready[site]) for site in sites}


def overlap(site: Site) -> Decline:
    return Decline(site.anchor, "overlap", "another fusion took its nodes")


def _find_decline(site: Site, readers: "_OutsideReaders", cyclic: bool) -> Decline | None:
    for node in site.nodes:
        for value in node.outputs:
            if value in readers.results or not (reader := readers.of(value)):
                continue
            if value not in site.optional:
                reason = f"its intermediate {value.name!r} is also read by {reader}"
                return Decline(site.anchor, "outside_reader", reason)
            if cyclic:
                reason = f"it would have to write {value.name!r}, which its inputs may depend on"
                return Decline(site.anchor, "cycle", reason)
    return None


class _OutsideReaders:
    """Tracks who would still read each tensor once the sites are fused. Sites may share nodes."""

    def __init__(self, sites: list[Site]) -> None:
        self._absorbed = Counter(node for site in sites for node in set(site.nodes))
        self.results = {value for site in sites for value in site.outputs}
        self._plugin_inputs = {value: site for site in sites for value in site.inputs}
        self._sites_at: dict[Node, list[Site]] = defaultdict(list)
        self._staying: dict[Value, Node] = {}
        for site in sites:
            for node in site.nodes:
                self._sites_at[node].append(site)
        for node in self._absorbed:
            for value in node.outputs:
                for reader in value.readers:
                    if reader not in self._absorbed:
                        self._staying.setdefault(value, reader)

    def of(self, value: Value) -> str | None:
        if value.escapes:
            return "a graph output, or the body of an If or Loop"
        if value in self._staying:
            return f"node {self._staying[value].label!r}"
        if value in self._plugin_inputs:
            return f"the plugin at {self._plugin_inputs[value].anchor.label!r}"
        return None

    def release(self, site: Site) -> list[Site]:
        """Leaves the site's nodes in the graph. Returns the sites to judge again."""
        self.results.difference_update(site.outputs)
        touched = [value.producer for value in site.outputs]
        for node in dict.fromkeys(site.nodes):
            self._absorbed[node] -= 1
            for value in node.inputs if self._absorbed[node] == 0 else ():
                if value not in self._staying:
                    self._staying[value] = node
                    touched.append(value.producer)
        return [other for node in touched if node for other in self._sites_at.get(node, ())]


def _latest_moves(graph: Graph, sites: list[Site]) -> dict[Value, int]:
    """Maps each tensor to the position of its last ancestor that a rewrite may move.

    A rewrite makes its optional output, and the Shape nodes on its intermediates, depend on all of
    the plugin's inputs. No cycle can form so long as those inputs depend only on earlier moved
    nodes.
    """
    moved = {site.optional[0] for site in sites if site.optional}
    absorbed = {value for site in sites for node in site.nodes for value in node.outputs}
    moved.update(reader.output for value in absorbed for reader in value.shape_readers)
    latest: dict[Value, int] = {}
    for node in graph.nodes:
        before = max((latest.get(v, -1) for v in (*node.inputs, *node.captures)), default=-1)
        for value in node.outputs:
            latest[value] = node.position if value in moved else before
    return latest

"""Decides which fusion gets the nodes that several have matched.

A user's kernel wins over every built-in fusion, and a built-in fusion over those that it
supersedes. If the guards then decline the winner, the losers get their sites back.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trt_fuse.graph_passes.fusions.base import Fusion
from trt_fuse.graph_passes.ir.graph import Graph
from trt_fuse.graph_passes.match import guards
from trt_fuse.graph_passes.match.guards import Verdict
from trt_fuse.graph_passes.match.site import Decline, Site

Decision = tuple[Fusion, Site | Decline, Verdict | Decline]


@dataclass(eq=False)
class _Candidate:
    fusion: Fusion
    found: Site | Decline
    # Set once the guards have declined a site that might have taken the nodes of others.
    decline: Decline | None = None

    @property
    def is_users(self) -> bool:
        return self.fusion.function is not None


def decide(graph: Graph, fusions: Sequence[Fusion]) -> Iterator[Decision]:
    """Yields each match with its verdict. A superseded match is no near miss, and is left out."""
    candidates = [_Candidate(f, found) for f in fusions for found in f.match(graph)]
    while True:
        sites = {c: c.found for c in candidates if isinstance(c.found, Site) and not c.decline}
        taken = _taken_by_users(sites)
        sites = {c: site for c, site in sites.items() if c not in taken}
        superseded = _superseded(candidates, sites)
        sites = {c: site for c, site in sites.items() if c not in superseded}
        verdicts = guards.judge(graph, list(sites.values()))
        for c, site in sites.items():
            verdict = verdicts[site]
            if isinstance(verdict, Decline) and (c.is_users or c.fusion.supersedes):
                c.decline = verdict
        if not any(winner.decline for winner in (*taken.values(), *superseded.values())):
            break

    for c in (c for c in candidates if c not in superseded):
        if isinstance(c.found, Decline):
            yield c.fusion, c.found, c.found
        elif c in taken:
            yield c.fusion, c.found, guards.overlap(c.found)
        else:
            yield c.fusion, c.found, c.decline or verdicts[c.found]


def _taken_by_users(sites: dict[_Candidate, Site]) -> dict[_Candidate, _Candidate]:
    """Maps each built-in site to a user's site, if either computes a result of the other."""
    users = {c: site for c, site in sites.items() if c.is_users}
    ends = {value.producer: c for c, site in users.items() for value in site.outputs}
    inside = {node: c for c, site in users.items() for node in site.nodes}
    return {
        c: user
        for c, site in sites.items()
        if not c.is_users
        for user in (
            *map(ends.get, site.nodes),
            *(v.producer and inside.get(v.producer) for v in site.outputs),
        )
        if user
    }


def _superseded(
    candidates: Sequence[_Candidate], sites: dict[_Candidate, Site]
) -> dict[_Candidate, _Candidate]:
    """Maps each built-in match to the superseding site, if any, that holds its anchor."""
    larger = {
        (name, node): c
        for c, site in sites.items()
        for name in c.fusion.supersedes
        for node in site.nodes
    }
    keys = {c: (c.fusion.name, c.found.anchor) for c in candidates if not c.is_users}
    return {c: larger[key] for c, key in keys.items() if key in larger}

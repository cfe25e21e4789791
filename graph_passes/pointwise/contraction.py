"""Merges the vertices of an acyclic graph, but never so that a cycle forms."""

from collections.abc import Callable, Collection, Iterable, Mapping

# A search that would follow more edges gives up, which keeps the cost of a merge constant.
_MAX_EDGES = 512


class Contraction:
    """A graph with a topological order, which limits each cycle search to the span of a merge."""

    def __init__(self, count: int, edges: Iterable[tuple[int, int]]) -> None:
        """Each edge runs from a lower vertex to a higher."""
        self._place = dict(enumerate(range(count)))
        self._after: dict[int, set[int]] = {vertex: set() for vertex in range(count)}
        self._before: dict[int, set[int]] = {vertex: set() for vertex in range(count)}
        for source, target in edges:
            self._after[source].add(target)
            self._before[target].add(source)

    def merge(self, vertices: Collection[int]) -> int | None:
        """Merges the vertices and returns the one that remains, or None if a cycle may form."""
        places = sorted(self._place[vertex] for vertex in vertices)
        later = self._reached(vertices, self._after, lambda place: place < places[-1])
        earlier: set[int] | None = set()
        place = places[-1]
        if later != set():
            earlier = self._reached(vertices, self._before, lambda place: place > places[0])
            if earlier == set():
                place = places[0]
            elif earlier is None or later is None or earlier & later:
                return None
            else:
                place = self._part(earlier, later, places)
        kept = max(vertices, key=lambda v: (len(self._after[v]) + len(self._before[v]), v))
        for vertex in set(vertices) - {kept}:
            self._relink(vertex, kept)
        self._place[kept] = place
        return kept

    def _reached(
        self, start: Collection[int], edges: Mapping[int, set[int]], is_near: Callable[[int], bool]
    ) -> set[int] | None:
        found: set[int] = set()
        pending, followed = list(start), 0
        while pending:
            neighbours = edges[pending.pop()]
            if (followed := followed + len(neighbours)) > _MAX_EDGES:
                return None
            new = [v for v in neighbours - found if v not in start and is_near(self._place[v])]
            found.update(new)
            pending += new
        return found

    def _part(self, earlier: set[int], later: set[int], freed: list[int]) -> int:
        """Reorders `earlier` before `later` within their positions. Returns a position between."""
        first, last = (sorted(side, key=self._place.__getitem__) for side in (earlier, later))
        places = sorted([*freed, *(self._place[vertex] for vertex in (*first, *last))])
        self._place.update(zip(first, places, strict=False))
        self._place.update(zip(last, places[-len(last) :], strict=True))
        return places[len(first)]

    def _relink(self, gone: int, kept: int) -> None:
        for outward, inward in ((self._after, self._before), (self._before, self._after)):
            for neighbour in outward.pop(gone):
                inward[neighbour].remove(gone)
                if neighbour != kept:
                    inward[neighbour].add(kept)
                    outward[kept].add(neighbour)

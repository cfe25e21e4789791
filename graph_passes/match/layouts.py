"""Follows an attention's axes through transposes, and through reshapes that merge or split them.

The roles are batch, heads, sequence, d for a head's channels, t for the keys of a score, and g for
the copies of a grouped head.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trt_fuse.graph_passes.ir import dims
from trt_fuse.graph_passes.ir.dims import Dim, Shape
from trt_fuse.graph_passes.ir.graph import Node, Value
from trt_fuse.graph_passes.match.channels import alike
from trt_fuse.graph_passes.match.walks import RESHAPES, permutation


@dataclass(frozen=True)
class Layout:
    """The roles that each axis of a tensor merges. A role of length 1 is in none."""

    axes: tuple[str, ...]
    sizes: Mapping[str, Dim]

    @classmethod
    def of(cls, axes: Sequence[str], sizes: Mapping[str, Dim]) -> "Layout":
        return cls(tuple("".join(r for r in axis if sizes[r] != 1) for axis in axes), sizes)

    @property
    def order(self) -> str:
        return "".join(self.axes)

    def fits(self, *axes: str) -> bool:
        return Layout.of(axes, self.sizes).axes == self.axes

    def after(self, node: Node) -> "Layout | None":
        """Returns the layout of a node's result, if this is that of its data."""
        if node.op == "Transpose":
            return Layout(tuple(self.axes[axis] for axis in permutation(node)), self.sizes)
        return self.reshaped(node.output.shape) if node.op in RESHAPES else self._kept(node.output)

    def before(self, node: Node, data: Value) -> "Layout | None":
        """Returns the layout of a node's `data`, if this is that of its result."""
        if node.op == "Transpose" and data.rank == len(self.axes):
            places = map(permutation(node).index, range(data.rank))
            return Layout(tuple(self.axes[place] for place in places), self.sizes)
        return self.reshaped(data.shape) if node.op in RESHAPES else self._kept(data)

    def _kept(self, value: Value) -> "Layout | None":
        """Returns this layout, unless an elementwise node has broadcast it to or from `value`."""
        if value.shape is None or value.rank != len(self.axes):
            return None
        pairs = zip(self.axes, value.shape, strict=True)
        return self if all(bool(axis) == (size != 1) for axis, size in pairs) else None

    def reshaped(self, shape: Shape | None) -> "Layout | None":
        """Returns the layout of the same elements in `shape`, if that cuts no role in two."""
        if shape is None:
            return None
        first, rest = self._leading(self.order, shape)
        last, rest = self._leading(rest[::-1], shape[len(first) :][::-1])
        # The number of elements doesn't change, which proves one more length.
        unproven = len(shape) - len(first) - len(last)
        if unproven > 1 or (rest and not unproven):
            return None
        axes = (*first, *(axis[::-1] for axis in [*last, *[rest] * unproven][::-1]))
        pairs = zip(axes, shape, strict=True)
        renamed = {a: size for a, size in pairs if isinstance(self.sizes.get(a), str) and size != 1}
        return Layout(axes, {**self.sizes, **renamed})

    def _leading(self, roles: str, shape: Shape) -> tuple[list[str], str]:
        """Deals `roles` out to the axes, until one can't be proven. Also returns those left."""
        axes = []
        for size in shape:
            merged = (roles[:count] for count in range(len(roles) + 1))
            fitting = (a for a in merged if alike(dims.product(self.sizes[r] for r in a), size))
            if (axis := next(fitting, None)) is None:
                break
            axes.append(axis)
            roles = roles[len(axis) :]
        return axes, roles


@dataclass(frozen=True)
class Placed:
    value: Value
    layout: Layout


def ungrouped(heads: Placed) -> tuple[list[Placed], list[Node]] | None:
    """Steps back through the nodes that give each key head to several consecutive query heads."""
    merge = heads.value.made_by(*RESHAPES)
    repeat = (merge.inputs[0] if merge else heads.value).made_by("Expand", "Tile")
    if repeat is None or (merge and (repeat.output.escapes or repeat.output.readers != [merge])):
        return None
    few, many, count = repeat.inputs[0].shape, repeat.output.shape, heads.layout.sizes["h"]
    if few is None or many is None or len(few) != len(many):
        return None
    grown = [axis for axis in range(len(few)) if not alike(few[axis], many[axis])]
    if len(grown) != 1 or few[grown[0]] != 1:
        return None
    if (shared := dims.quotient(count, copies := many[grown[0]])) is None:
        return None
    split = [axis.replace("h", "hg") for axis in heads.layout.axes]
    layout = Layout.of(split, {**heads.layout.sizes, "h": shared, "g": copies}).reshaped(many)
    if layout is None or layout.axes[grown[0]] != "g":
        return None
    single = Layout.of(layout.axes, {**layout.sizes, "g": 1})
    path = [Placed(repeat.output, layout), Placed(repeat.inputs[0], single)]
    return path, [repeat, *([merge] if merge else [])]

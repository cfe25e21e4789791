"""Finds the kinds of fusion that `--fusions auto` can choose between in a model."""

from trt_fuse.builder.common.candidates import Fusions
from trt_fuse.builder.rewrite.fusions import apply_fusions
from trt_fuse.builder.rewrite.prepared import Prepared
from trt_fuse.builder.selection.search import SearchSpace
from trt_fuse.graph_passes.fusing import carried_fusions
from trt_fuse.graph_passes.fusions.registry import ALL, OPT_IN
from trt_fuse.graph_passes.pointwise import fusion as pointwise


def search_space(prepared: Prepared) -> SearchSpace:
    """Starts from the fusions of `prepared`, and adds the others that could get a site."""
    start = kinds_with_sites(prepared)
    own = {kernel.name for kernel in prepared.kernels}  # these hide our fusions of the same name
    supersedes = {f.name: set(f.supersedes) - own for f in (*ALL, *OPT_IN) if f.name not in own}
    kinds = list(dict.fromkeys([*prepared.fusions, *_opt_in_kinds()]))
    # A fusion may take every site of those that it supersedes, so look again without it.
    found, remaining = set(start), set(kinds)
    while True:
        present = carried_fusions(apply_fusions(prepared.original, remaining, prepared.kernels)[0])
        found |= present
        larger = {kind for kind in present & remaining if supersedes.get(kind, set()) - found}
        if not larger:
            break
        remaining -= larger

    # A lossy kind that is not in `start` has no site that may be fused.
    lossy = {fusion.name for fusion in OPT_IN if fusion.lossy} - own
    others = [kind for kind in kinds if kind in found - {*start, *lossy, pointwise.NEEDED}]
    superseded = {
        kind: by
        for kind in others
        if (by := tuple(other for other in start if kind in supersedes.get(other, ())))
    }
    return SearchSpace(start, tuple(kind for kind in others if kind not in superseded), superseded)


def kinds_with_sites(prepared: Prepared) -> Fusions:
    """Returns the kinds that are fused in `prepared`, except what the parser needs."""
    found = carried_fusions(prepared.fused) - {pointwise.NEEDED}
    return tuple(kind for kind in prepared.fusions if kind in found)


def _opt_in_kinds() -> Fusions:
    return (pointwise.NAME, *(fusion.name for fusion in OPT_IN if not fusion.lossy))

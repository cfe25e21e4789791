"""Turns `--fusions` into a list of fusions, and applies them."""

import functools
from collections.abc import Collection, Sequence

from trt_fuse import graph_passes
from trt_fuse.builder.kernels.kernel import Kernel
from trt_fuse.errors import InputError
from trt_fuse.graph_passes import FUSIONS, Report, Skipped
from trt_fuse.graph_passes.fusing import CHOICES
from trt_fuse.graph_passes.fusions.registry import OPT_IN
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.user_ops.calls import write_out_calls


def select_fusions(names: Collection[str], kernels: Sequence[Kernel] = ()) -> tuple[str, ...]:
    """Expands "all" and "none", refuses unknown names, and returns the rest in the usual order."""
    if set(names) == {"none"}:
        return ()
    if "none" in names:
        raise InputError("--fusions has none beside other names. Pass one or the other.")
    own = [kernel.name for kernel in kernels]
    known = (*(name for name in CHOICES if name not in own), *own)
    if unknown := [name for name in names if name not in (*known, "all")]:
        raise InputError(
            f"There is no fusion named {unknown[0]!r}. "
            f"Pass all, none, or some of: {','.join(known)}. "
            "For a kernel of your own, pass its file with --kernels."
        )
    if "all" in names:
        names = [*names, *FUSIONS, *own]
    return tuple(name for name in known if name in names)


def starting_fusions(names: Collection[str], kernels: Sequence[Kernel] = ()) -> tuple[str, ...]:
    """Like `select_fusions`, for a build: there "auto" is allowed, and starts from "all"."""
    return select_fusions(["all" if name == "auto" else name for name in names], kernels)


def apply_fusions(
    model: Model, fusions: Collection[str], kernels: Sequence[Kernel]
) -> tuple[Model, Report]:
    """Fuses `model`. A node that calls a kernel's op and isn't fused is written in standard ops."""
    chosen = [kernel.fusion for kernel in kernels if kernel.name in fusions]
    others = [kernel.fusion for kernel in kernels if kernel.name not in fusions]
    fuse = functools.partial(graph_passes.fuse, extra=chosen) if chosen else graph_passes.fuse
    fused, report = fuse(write_out_calls(model, others), [n for n in CHOICES if n in fusions])
    return write_out_calls(fused, chosen), report


def keep_exact(
    fused: Model, report: Report, fusions: Collection[str], declined: Sequence[Skipped]
) -> tuple[Model, Report]:
    """Writes the `declined` plugin nodes in standard ONNX, and offers that to smaller fusions."""
    if not declined:
        return fused, report
    kinds = {site.fusion for site in declined}
    smaller = [name for f in OPT_IN if f.name in kinds for name in f.supersedes if name in fusions]
    fused = graph_passes.expand(fused, only={site.node for site in declined})
    fused, again = graph_passes.fuse(fused, smaller)
    earlier = {site.node: site for site in report.fused}
    sites = tuple(earlier.get(site.node, site) for site in again.fused)
    return fused, Report(sites, (*report.skipped, *declined))

"""Times the fused engine against the stock one, and keeps neither."""

from collections.abc import Iterable
from pathlib import Path

from trt_fuse.builder.checks.checker import Checker
from trt_fuse.builder.checks.compare import Tolerance
from trt_fuse.builder.common.backends import select_backend
from trt_fuse.builder.common.child import HeadedProgress, Progress
from trt_fuse.builder.common.open_model import open_model, scratch_folder
from trt_fuse.builder.common.paths import StrPath, as_paths, protect_inputs
from trt_fuse.builder.engine_maker import EngineMaker
from trt_fuse.builder.kernels.loading import load_kernels
from trt_fuse.builder.prepare import Precision, ShapeSpecs, prepare
from trt_fuse.builder.rewrite import select_fusions
from trt_fuse.builder.selection.trials import Selection, fastest_engine, kinds_with_sites
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.precision.formats import select_format

_STOCK_AND_FUSED = 2


def stock_against_fused(
    model: Path,
    shapes: ShapeSpecs,
    *,
    backend: str,
    fusions: str | Iterable[str],
    precision: str | None,
    inputs: Path | None,
    outputs: Iterable[Path],
    check: bool,
    progress: Progress,
    kernels: Iterable[StrPath] = (),
    cache: bool = True,
) -> Selection:
    """`outputs` are the files that the caller means to write."""
    files = as_paths(kernels)
    own = load_kernels(files)
    names, target = select_fusions(fusions, own), select_format(precision)
    progress("Fusing", None)
    with open_model(model) as loaded, scratch_folder() as scratch:
        protect_inputs(outputs, model, [*files, *as_paths(inputs or ())])
        chosen = select_backend(backend)
        if obstacle := chosen.why_no_run():
            raise InputError(f"Cannot time an engine: {obstacle}.")
        conversion = Precision(target, scratch, opt_shapes_only=not check)
        prepared = prepare(loaded, names, shapes, inputs, conversion, own, cache, progress)
        if not kinds_with_sites(prepared):
            raise InputError(
                "Nothing is fused that the stock engine can do without, so there is nothing to "
                "compare. `trt-fuse fuse` says why a site is not."
            )
        headed = HeadedProgress(progress)
        maker = EngineMaker(chosen, Checker(prepared, Tolerance(), headed, check), headed)
        return fastest_engine(maker, prepared, _STOCK_AND_FUSED, scratch(), named_only=True)

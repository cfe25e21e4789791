"""`trt-fuse bench engine`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from trt_fuse.builder.common.paths import protect_inputs
from trt_fuse.builder.options import BenchKeywords, BuildOptions
from trt_fuse.cli import summary
from trt_fuse.cli.options import FUSIONS_WITHOUT_AUTO, Model, Verbose, with_flags
from trt_fuse.cli.progress import shown_progress
from trt_fuse.errors import TrtFuseError
from trt_fuse.files import staged_files

_FROM_THE_RECORD = ("format_version", "profile", "profiles", "options", "candidates")


@with_flags(BenchKeywords, fusions=FUSIONS_WITHOUT_AUTO)
def engine(
    model: Model,
    *,
    keywords: dict[str, Any],
    json_path: Annotated[
        Path | None, typer.Option("--json", help="Write the results here.")
    ] = None,
    verbose: Verbose = False,
) -> None:
    """Build a model's stock engine and its fused one, and time them in turns."""
    from trt_fuse.builder import steps
    from trt_fuse.plugins.gpu import current_gpu

    options = BuildOptions.of({"fusions": "all", **keywords})
    written = [json_path] if json_path else []
    protect_inputs(written, model, options.kernels, data=())
    with staged_files() as stage:
        draft = json_path and stage(json_path)
        with summary.checks_shown_on_failure(), shown_progress(verbose) as progress:
            compared = steps.compare_with_stock(model, written, options, progress)
        result = compared.result
        summary.show_warnings(result.warnings)
        summary.show_repairs(result.repairs)
        summary.show_candidates(result.candidates, mark_chosen=False)
        if any(candidate.failure for candidate in result.candidates):
            raise TrtFuseError("One of the two engines failed, so there is nothing to compare.")
        device = current_gpu().name
        print(f"Timed on {device}" + ", in profile 0" * (len(compared.record.profiles) > 1))
        if draft:
            record = dataclasses.asdict(compared.record)
            results = {"device": device} | {name: record[name] for name in _FROM_THE_RECORD}
            draft.write_text(json.dumps(results, indent=2) + "\n")

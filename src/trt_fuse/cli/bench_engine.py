"""`trt-fuse bench engine`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from trt_fuse.builder.common.results import each_once
from trt_fuse.cli import options, summary
from trt_fuse.cli.progress import shown_progress
from trt_fuse.errors import TrtFuseError
from trt_fuse.files import staged_files


def engine(
    model: options.Model,
    min_shapes: options.MinShapes = None,
    opt_shapes: options.OptShapes = None,
    max_shapes: options.MaxShapes = None,
    backend: options.Backend = "auto",
    fusions: options.Fusions = None,
    precision: options.Precision = None,
    inputs: options.Inputs = None,
    no_check: options.NoCheck = False,
    json_path: Annotated[
        Path | None, typer.Option("--json", help="Write the results here.")
    ] = None,
    kernels: options.Kernels = None,
    no_cache: options.NoCache = False,
    verbose: options.Verbose = False,
) -> None:
    """Build a model's stock engine and its fused one, and time them in turns."""
    from trt_fuse.builder.artifacts.record import FORMAT_VERSION, candidate_records
    from trt_fuse.builder.common.paths import protect_inputs
    from trt_fuse.builder.selection.benchmark import stock_against_fused
    from trt_fuse.plugins.gpu import current_gpu

    outputs = [json_path] if json_path else []
    protect_inputs(outputs, model, kernels or (), data=())
    with staged_files() as stage:
        draft = json_path and stage(json_path)
        with summary.checks_shown_on_failure(), shown_progress(verbose) as progress:
            outcome = stock_against_fused(
                model,
                (
                    options.joined(min_shapes),
                    options.joined(opt_shapes),
                    options.joined(max_shapes),
                ),
                backend=backend,
                fusions=options.joined(fusions, "all"),
                precision=precision,
                inputs=inputs,
                outputs=outputs,
                check=not no_check,
                progress=progress,
                kernels=kernels or (),
                cache=not no_cache,
            )
        made = outcome.made
        summary.show_warnings(each_once(made.prepared.warnings, made.built.warnings))
        summary.show_repairs(made.prepared.repairs)
        summary.show_candidates(outcome.candidates, mark_chosen=False)
        if any(candidate.failure for candidate in outcome.candidates):
            raise TrtFuseError("One of the two engines failed, so there is nothing to compare.")
        device = current_gpu().name
        print(f"Timed on {device}")
        if draft:
            results = {
                "format_version": FORMAT_VERSION,  # the record's, whose fields these are
                "device": device,
                "profile": dataclasses.asdict(made.prepared.profile),
                "candidates": candidate_records(outcome.candidates),
            }
            draft.write_text(json.dumps(results, indent=2) + "\n")

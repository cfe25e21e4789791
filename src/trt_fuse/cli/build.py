"""The `build` command."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import trt_fuse
from trt_fuse.builder.options import BuildKeywords
from trt_fuse.cli import options, summary
from trt_fuse.cli.progress import shown_progress
from trt_fuse.errors import InputError, TrtFuseError

_ENGINE_SUFFIXES = (".engine", ".plan", ".trt")


@options.with_flags(BuildKeywords)
def build(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL...", help="ONNX models.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="The engine, if not MODEL.engine. For several, their folder."
        ),
    ] = None,
    *,
    keywords: dict[str, Any],
    jobs: options.Jobs = None,
    ray: options.Ray = None,
    verbose: options.Verbose = False,
) -> None:
    """Fuse each model, build its engine and check it."""
    if len(models) == 1 and jobs is None and ray is None:
        with summary.checks_shown_on_failure(), shown_progress(verbose) as progress:
            result = trt_fuse.build(models[0], output, progress=progress, **keywords)
        summary.show_build(result)
        summary.show_serve_command(keywords, result.engine.stem)
        return

    engines = _folder_or_engines(output, len(models))
    with shown_progress(verbose) as progress:
        outcomes = trt_fuse.build_all(
            models, engines, jobs=jobs, ray=ray, progress=progress, **keywords
        )
    _show_outcomes(models, outcomes, keywords)


def _folder_or_engines(output: Path | None, models: int) -> Path | list[Path] | None:
    """Reads -o. In `build *.onnx -o DIR -j 4` it is a folder, even if only one model matches."""
    if output is None or os.path.isdir(output):  # noqa: PTH112
        return output
    if models == 1 and output.suffix:
        return [output]
    if output.suffix in _ENGINE_SUFFIXES:
        raise InputError(f"{models} models can't share the engine {output}. Pass -o a folder.")
    return output


def _show_outcomes(
    models: Sequence[Path],
    outcomes: Sequence[trt_fuse.BuildResult | TrtFuseError],
    keywords: dict[str, Any],
) -> None:
    """Prints each outcome. Raises if a build failed: InputError if all failures were bad input."""
    by_model = dict(zip(models, outcomes, strict=True))
    for model, outcome in by_model.items():
        print(f"{model}:", flush=True)
        if isinstance(outcome, trt_fuse.CheckError):
            summary.show_checks(outcome.checks)
        if isinstance(outcome, TrtFuseError):
            print("No engine was written\n", flush=True)
        else:
            summary.show_build(outcome)
            print()
    failures = {model: o for model, o in by_model.items() if isinstance(o, TrtFuseError)}
    built = len(by_model) - len(failures)
    print(f"Built {built} of {len(by_model)}", flush=True)
    if built:
        summary.show_serve_command(keywords)
    for model, error in failures.items():
        print(f"error: {model}: {error}", file=sys.stderr)
    if failures:
        is_input = all(isinstance(error, InputError) for error in failures.values())
        kind = InputError if is_input else TrtFuseError
        raise kind(f"No engine was written for {', '.join(map(str, failures))}.")

"""The `pipeline` command."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import trt_fuse
from trt_fuse.builder.selection.search import DEFAULT_BUILDS
from trt_fuse.cli import options, summary
from trt_fuse.cli.progress import shown_progress

_RANGE = "N|MIN:OPT:MAX"

Side = Annotated[str | None, typer.Option(metavar=_RANGE, help="Pixels, if not the model's own.")]


def pipeline(
    source: Annotated[
        str, typer.Argument(help="A folder of diffusers weights or ONNX models, or a hub name.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the engines.")],
    batch: Annotated[str, typer.Option(metavar=_RANGE, help="Images for each call.")] = "1",
    height: Side = None,
    width: Side = None,
    variant: Annotated[
        str | None, typer.Option(help="The weight files to read, such as fp16.")
    ] = None,
    precision: options.Precision = None,
    backend: options.Backend = "auto",
    fusions: options.BuildFusions = None,
    max_builds: options.MaxBuilds = DEFAULT_BUILDS,
    timing_cache: options.TimingCache = None,
    triton_repo: options.TritonRepo = None,
    no_check: options.NoCheck = False,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    jobs: options.Jobs = None,
    ray: options.Ray = None,
    no_cache: options.NoCache = False,
    kernels: options.Kernels = None,
    verbose: options.Verbose = False,
) -> None:
    """Build the engines of a Stable Diffusion pipeline."""
    with (
        _failed_part_named(),
        summary.checks_shown_on_failure(),
        shown_progress(verbose) as progress,
    ):
        results = trt_fuse.build_pipeline(
            source,
            output,
            batch=batch,
            height=height,
            width=width,
            variant=variant,
            precision=precision,
            backend=backend,
            fusions=options.joined(fusions, "auto"),
            max_builds=max_builds,
            timing_cache=timing_cache,
            triton_repo=triton_repo,
            check=not no_check,
            rtol=rtol,
            atol=atol,
            jobs=jobs,
            ray=ray,
            cache=not no_cache,
            kernels=kernels or (),
            progress=progress,
        )
    for part, result in results.items():
        print(f"{part}:")
        summary.show_build(result)
        print()
    print(f"To use them: trt_fuse.use_engines(pipeline, {str(output)!r})")
    if triton_repo is not None:
        summary.show_serve_command(triton_repo)


@contextmanager
def _failed_part_named() -> Iterator[None]:
    try:
        yield
    except trt_fuse.TrtFuseError as error:
        for note in getattr(error, "__notes__", ()):
            print(note, file=sys.stderr)
        raise

"""The `pipeline` command."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import trt_fuse
from trt_fuse.builder.options import PipelineKeywords
from trt_fuse.cli import options, summary
from trt_fuse.cli.progress import shown_progress

_RANGE = "N|MIN:OPT:MAX"

Side = Annotated[str | None, typer.Option(metavar=_RANGE, help="Pixels, if not the model's own.")]


@options.with_flags(PipelineKeywords)
def pipeline(
    source: Annotated[
        str, typer.Argument(help="A folder of diffusers weights or ONNX models, or a hub name.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the engines.")],
    batch: Annotated[str, typer.Option(metavar=_RANGE, help="Images for each call.")] = "1",
    height: Side = None,
    width: Side = None,
    frames: Annotated[
        str | None, typer.Option(metavar=_RANGE, help="A video's frames, if not the model's own.")
    ] = None,
    variant: Annotated[
        str | None, typer.Option(help="The weight files to read, such as fp16.")
    ] = None,
    controlnet: Annotated[
        list[str] | None,
        typer.Option(metavar="SOURCE", help="A ControlNet's folder or hub name. Repeatable."),
    ] = None,
    *,
    keywords: dict[str, Any],
    jobs: options.Jobs = None,
    ray: options.Ray = None,
    verbose: options.Verbose = False,
) -> None:
    """Build the engines of a diffusion pipeline."""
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
            frames=frames,
            variant=variant,
            controlnet=controlnet,
            jobs=jobs,
            ray=ray,
            progress=progress,
            **keywords,
        )
    for part, result in results.items():
        print(f"{part}:")
        summary.show_build(result)
        print()
    print(f"To use them: trt_fuse.use_engines(pipeline, {str(output)!r})")
    summary.show_serve_command(keywords)


@contextmanager
def _failed_part_named() -> Iterator[None]:
    try:
        yield
    except trt_fuse.TrtFuseError as error:
        for note in getattr(error, "__notes__", ()):
            print(note, file=sys.stderr)
        raise

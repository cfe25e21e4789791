"""`trt-fuse run`: runs an engine and prints its latency."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trt_fuse.builder.common.shapes import spell_shape, spell_shapes
from trt_fuse.cli.summary import show_table

if TYPE_CHECKING:
    from trt_fuse.builder.runtime.run_files import Run


def run(
    engine: Annotated[Path, typer.Argument(help="The engine.")],
    inputs: Annotated[
        Path | None,
        typer.Option(help="Your own inputs (.npz or Polygraphy JSON), if not random ones."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the outputs in this .npz file.")
    ] = None,
    weight_streaming_budget: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="How much of the weights to keep on the GPU, like 4GB."),
    ] = None,
    allow_host_code: Annotated[
        bool,
        typer.Option("--allow-host-code", help="Load a version-compatible engine that you trust."),
    ] = False,
) -> None:
    """Run an engine, and print its latency. Needs a GPU."""
    from trt_fuse.builder.runtime.run_files import run_engine

    run_engine(
        engine,
        inputs,
        output,
        _show,
        allow_host_code=allow_host_code,
        weight_streaming_budget=weight_streaming_budget,
    )
    if output is not None:
        print(f"Wrote {output}")


def _show(run: Run) -> None:
    shapes = spell_shapes({name: array.shape for name, array in run.inputs.items()})
    outputs = [f"{name}: {a.dtype} {spell_shape(a.shape)}" for name, a in run.outputs.items()]
    show_table(
        [
            ("Inputs", f"{shapes or 'none'}, in profile {run.profile}"),
            *(("Output", output) for output in outputs),
            ("Latency", f"{run.latency_ms:.4g} ms, without copies to and from the GPU"),
        ]
    )

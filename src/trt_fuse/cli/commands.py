"""The commands and their options."""

from pathlib import Path
from typing import Annotated

import typer

import trt_fuse
from trt_fuse.cli import bench, bench_engine, cache, summary
from trt_fuse.cli.build import build
from trt_fuse.cli.options import (
    Atol,
    Fusions,
    Inputs,
    Kernels,
    MaxShapes,
    MinShapes,
    Model,
    NoCache,
    OptShapes,
    Output,
    Outputs,
    Precision,
    Rtol,
    Verbose,
    joined,
)
from trt_fuse.cli.pipeline import pipeline
from trt_fuse.cli.progress import shown_progress
from trt_fuse.cli.repeats import Command

app = typer.Typer(
    help="Fuse an ONNX model, build a TensorRT engine from it, and check the result.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(cache.app, name="cache")
app.add_typer(bench.app, name="bench")
bench.app.command(cls=Command)(bench_engine.engine)


app.command(cls=Command)(build)


@app.command(cls=Command)
def fuse(
    model: Model,
    output: Output,
    report: Annotated[Path | None, typer.Option(help="Write every site here, as JSON.")] = None,
    fusions: Fusions = None,
    precision: Precision = None,
    outputs: Outputs = None,
    min_shapes: MinShapes = None,
    opt_shapes: OptShapes = None,
    max_shapes: MaxShapes = None,
    inputs: Inputs = None,
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Don't compare the conversion with FP32.")
    ] = False,
    rtol: Rtol = None,
    atol: Atol = None,
    no_cache: NoCache = False,
    kernels: Kernels = None,
) -> None:
    """Repair a model and rewrite it to use the plugins. Needs no GPU and no TensorRT."""
    with summary.checks_shown_on_failure(), shown_progress() as progress:
        result = trt_fuse.fuse(
            model,
            output,
            fusions=joined(fusions, "all"),
            report=report,
            precision=precision,
            outputs=joined(outputs),
            min_shapes=joined(min_shapes),
            opt_shapes=joined(opt_shapes),
            max_shapes=joined(max_shapes),
            inputs=inputs,
            check=not no_check,
            rtol=rtol,
            atol=atol,
            cache=not no_cache,
            kernels=kernels or (),
            progress=progress,
        )
    summary.show_sites(result)
    print(f"Wrote {output}")


@app.command(cls=Command)
def expand(model: Model, output: Output) -> None:
    """Rewrite a fused model as standard ONNX."""
    trt_fuse.expand(model, output)
    print(f"Wrote {output}")


@app.command(cls=Command)
def check(
    model: Model,
    engine: Annotated[Path | None, typer.Argument(help="An engine built from it.")] = None,
    min_shapes: MinShapes = None,
    opt_shapes: OptShapes = None,
    max_shapes: MaxShapes = None,
    fusions: Annotated[
        list[str] | None,
        typer.Option(metavar="all|none|a,b", help="The fusions, if not the engine's, or all."),
    ] = None,
    precision: Precision = None,
    outputs: Outputs = None,
    inputs: Inputs = None,
    rtol: Rtol = None,
    atol: Atol = None,
    no_cache: NoCache = False,
    kernels: Kernels = None,
    verbose: Verbose = False,
) -> None:
    """Compare the rewrite, the plugins and an engine with the original model."""
    with summary.checks_shown_on_failure(), shown_progress(verbose) as progress:
        result = trt_fuse.check(
            model,
            engine,
            min_shapes=joined(min_shapes),
            opt_shapes=joined(opt_shapes),
            max_shapes=joined(max_shapes),
            fusions=joined(fusions),
            precision=precision,
            outputs=joined(outputs),
            inputs=inputs,
            rtol=rtol,
            atol=atol,
            cache=not no_cache,
            kernels=kernels or (),
            progress=progress,
        )
    summary.show_sites(result)
    summary.show_checks(result.checks)


app.command(cls=Command)(pipeline)


@app.command()
def doctor() -> None:
    """Show what is installed, what will run, and what to install."""
    summary.show_table(trt_fuse.doctor().items())


@app.command()
def plugin_path() -> None:
    """Print the plugin library's path."""
    print(trt_fuse.plugin_path())

"""The commands and their options."""

from pathlib import Path
from typing import Annotated, Any

import typer

import trt_fuse
from trt_fuse.builder.options import CheckKeywords, FuseKeywords
from trt_fuse.cli import bench, bench_engine, cache, summary
from trt_fuse.cli.build import build
from trt_fuse.cli.inspect import inspect
from trt_fuse.cli.options import FUSIONS_WITHOUT_AUTO, Model, Output, Verbose, with_flags
from trt_fuse.cli.pipeline import pipeline
from trt_fuse.cli.progress import shown_progress
from trt_fuse.cli.repeats import Command
from trt_fuse.cli.run import run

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
@with_flags(
    FuseKeywords,
    fusions=FUSIONS_WITHOUT_AUTO,
    check={"help": "Don't compare the conversion with FP32."},
)
def fuse(
    model: Model,
    output: Output,
    report: Annotated[Path | None, typer.Option(help="Write every site here, as JSON.")] = None,
    *,
    keywords: dict[str, Any],
) -> None:
    """Repair a model and rewrite it to use the plugins. Needs no GPU and no TensorRT."""
    with summary.checks_shown_on_failure(), shown_progress() as progress:
        result = trt_fuse.fuse(model, output, report=report, progress=progress, **keywords)
    summary.show_sites(result)
    print(f"Wrote {output}")


@app.command(cls=Command)
def expand(model: Model, output: Output) -> None:
    """Rewrite a fused model as standard ONNX."""
    trt_fuse.expand(model, output)
    print(f"Wrote {output}")


@app.command(cls=Command)
@with_flags(
    CheckKeywords,
    fusions=FUSIONS_WITHOUT_AUTO | {"help": "The fusions, if not the engine's, or all."},
)
def check(
    model: Model,
    engine: Annotated[Path | None, typer.Argument(help="An engine built from it.")] = None,
    *,
    keywords: dict[str, Any],
    allow_host_code: Annotated[
        bool,
        typer.Option("--allow-host-code", help="Run a version-compatible engine that you trust."),
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Compare the rewrite, plugins and engine with the model."""
    with summary.checks_shown_on_failure(), shown_progress(verbose) as progress:
        result = trt_fuse.check(
            model, engine, allow_host_code=allow_host_code, progress=progress, **keywords
        )
    summary.show_sites(result)
    summary.show_checks(result.checks)


app.command(cls=Command)(pipeline)
app.command(cls=Command)(inspect)
app.command(cls=Command)(run)


@app.command()
def doctor() -> None:
    """Show what is installed, what will run, and what to install."""
    summary.show_table(trt_fuse.doctor().items())


@app.command()
def plugin_path() -> None:
    """Print the plugin library's path."""
    print(trt_fuse.plugin_path())

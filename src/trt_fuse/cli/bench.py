"""`trt-fuse bench`."""

import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from trt_fuse.cli import bench_models
from trt_fuse.cli.repeats import Command
from trt_fuse.errors import InputError
from trt_fuse.files import staged_files
from trt_fuse.install import install_command

app = typer.Typer(help="Measure speed on this GPU.", no_args_is_help=True)

_CHART_SUFFIXES = (".png", ".svg", ".pdf")


@app.command(cls=Command)
def kernels(
    json: Annotated[Path | None, typer.Option(help="Write the results here.")] = None,
    chart: Annotated[
        Path | None, typer.Option(help="Draw them here (.png, .svg, .pdf), if not beside the JSON.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WORDS",
            help="Run the cases whose names hold all these words. Repeat it, or use commas, for "
            "alternatives.",
        ),
    ] = None,
    no_peers: Annotated[bool, typer.Option("--no-peers", help="Skip PyTorch and Liger.")] = False,
    kernels: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Time this file's kernels, and not ours. Repeatable."),
    ] = None,
) -> None:
    """Time each plugin beside the memory floor and every peer that is installed."""
    from trt_fuse.bench import report
    from trt_fuse.bench.choice import choose_cases
    from trt_fuse.bench.kernels import measure, source_commit
    from trt_fuse.plugins.gpu import GpuUnavailable, current_gpu

    chart = _chart_path(chart, json)
    cases = choose_cases(
        ",".join(only or []), kernels or [], lambda text: typer.echo(f"warning: {text}", err=True)
    )
    try:
        device = current_gpu().name
    except GpuUnavailable as error:
        raise InputError(f"Cannot time the kernels: {error}.") from None

    with staged_files() as stage:  # a path that can't be written is refused before the work
        json_draft, chart_draft = (stage(path) if path else None for path in (json, chart))
        results = measure(cases, not no_peers, lambda case: typer.echo(case.label, err=True))
        print(f"{device}, microseconds\n\n{report.table(results)}\n\n{report.summary(results)}")
        if json_draft:
            json_draft.write_text(report.as_json(results, device, source_commit()))
        if chart_draft:
            report.draw_chart(results, device, chart_draft)
    if not no_peers and any(r.case.is_ours and not r.peers for r in results):
        print("No peer was timed: install PyTorch with CUDA, and liger-kernel.")


app.command(cls=Command)(bench_models.models)


def _chart_path(chart: Path | None, json: Path | None) -> Path | None:
    can_draw = importlib.util.find_spec("matplotlib") is not None
    if chart is None:
        return json.with_name(f"{json.stem}.chart.png") if json and json.name and can_draw else None
    if not can_draw:
        raise InputError(f"A chart needs matplotlib: {install_command('bench')}")
    if chart.suffix not in _CHART_SUFFIXES:
        raise InputError(
            f"A chart's name must end in {', '.join(_CHART_SUFFIXES)}, unlike {chart}."
        )
    return chart

"""`trt-fuse bench`."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trt_fuse.cli import bench_models
from trt_fuse.cli.repeats import Command
from trt_fuse.errors import InputError
from trt_fuse.files import staged_files
from trt_fuse.install import install_command

if TYPE_CHECKING:
    from trt_fuse.bench.case import Case
    from trt_fuse.bench.saved_runs import Run

app = typer.Typer(help="Measure speed on this GPU.", no_args_is_help=True)

_CHART_SUFFIXES = (".png", ".svg", ".pdf")
_Json = Annotated[Path | None, typer.Option(help="Write the results here.")]
_Chart = Annotated[
    Path | None, typer.Option(help="Draw them here (.png, .svg, .pdf), if not beside the JSON.")
]


@app.command(cls=Command)
def kernels(
    json: _Json = None,
    chart: _Chart = None,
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
    from trt_fuse.bench.choice import choose_cases
    from trt_fuse.bench.kernels import measure, source_commit
    from trt_fuse.bench.saved_runs import Run
    from trt_fuse.plugins.gpu import GpuUnavailable, current_gpu

    chart = _chart_path(chart, json)
    cases = choose_cases(",".join(only or []), kernels or [], _warn)
    try:
        device = current_gpu().name
    except GpuUnavailable as error:
        raise InputError(f"Cannot time the kernels: {error}.") from None

    failures: list[Exception] = []

    def on_error(case: "Case", error: Exception) -> None:
        if failures:
            _warn(f"{case.label} failed too: {error}")
        else:
            failures.append(error)

    with staged_files() as stage:  # a path that can't be written is refused before the work
        drafts = [stage(path) if path else None for path in (json, chart)]
        results = measure(cases, not no_peers, lambda c: typer.echo(c.label, err=True), on_error)
        if not results:
            raise failures[0]
        _publish(Run(results, device, source_commit()), *drafts)
    if not no_peers and any(r.case.is_ours and not r.peers for r in results):
        print("No peer was timed: install PyTorch with CUDA, and liger-kernel.")
    if failures:
        raise failures[0]


@app.command(cls=Command)
def merge(
    runs: Annotated[list[Path], typer.Argument(help="Files from `bench kernels --json`.")],
    json: _Json = None,
    chart: _Chart = None,
) -> None:
    """Join runs of `bench kernels`, and compare each case with torch.compile's best run."""
    from trt_fuse.bench import saved_runs

    chart = _chart_path(chart, json)
    run = saved_runs.merge(runs, _warn)
    with staged_files() as stage:
        _publish(run, *(stage(path) if path else None for path in (json, chart)))


app.command(cls=Command)(bench_models.models)


def _publish(run: "Run", json: Path | None, chart: Path | None) -> None:
    from trt_fuse.bench import report

    results = run.measurements
    print(f"{run.device}, microseconds\n\n{report.table(results)}\n\n{report.summary(results)}")
    if json:
        json.write_text(report.as_json(results, run.device, run.commit))
    if chart:
        report.draw_chart(results, run.device, chart)


def _warn(text: str) -> None:
    typer.echo(f"warning: {text}", err=True)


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

"""`trt-fuse bench models`."""

import functools
import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from trt_fuse.bench.model_catalog import MODELS, make_case, needs_diffusers
from trt_fuse.errors import InputError, TrtFuseError
from trt_fuse.files import require_writable, staged_files
from trt_fuse.install import install_command


def models(
    only: Annotated[
        str | None,
        typer.Option(metavar="NAMES", help=f"Time only these, with commas: {', '.join(MODELS)}."),
    ] = None,
    json: Annotated[Path | None, typer.Option(help="Write the results here.")] = None,
    no_compile: Annotated[
        bool, typer.Option("--no-compile", help="Skip torch.compile, which takes minutes.")
    ] = False,
    compile_fused: Annotated[
        bool, typer.Option("--compile-fused", help="Also time the fused model under torch.compile.")
    ] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Also list each variant's kernels, by total time.")
    ] = False,
) -> None:
    """Time whole models in PyTorch, with the plugins and without. Not in TensorRT."""
    if no_compile and compile_fused:
        raise InputError("--compile-fused needs torch.compile, which --no-compile skips. Drop one.")
    names = list(MODELS) if only is None else _chosen(only)
    _require_packages(names)
    if json:
        require_writable(json)
    device = _gpu_name()

    import torch

    from trt_fuse.bench import model_report
    from trt_fuse.bench.kernels import source_commit
    from trt_fuse.bench.models import compete, graph_timer

    results: dict[str, model_report.Standings] = {}
    commit, version = source_commit(), str(torch.__version__)
    typer.echo(f"{device}, PyTorch {version}, CUDA graphs. {model_report.CAVEAT}")
    note = functools.partial(typer.echo, err=True)
    with graph_timer() as timer:
        for name in names:
            case = make_case(name)
            # Each stage is printed and saved, so that it outlives a compilation that is stopped.
            for standings in compete(case, timer, not no_compile, compile_fused, note, profile):
                results[name] = standings
                typer.echo(f"\n{model_report.as_text(standings)}")
                if json:
                    text = model_report.as_json(results.values(), device, version, commit)
                    with staged_files() as stage:
                        stage(json).write_text(text)
    if failed := [f"{s.model}, {name}" for s in results.values() for name in s.failures]:
        raise TrtFuseError(f"Not timed: {'; '.join(failed)}.")


def _chosen(only: str) -> list[str]:
    names = list(dict.fromkeys(name.strip() for name in only.split(",")))
    if unknown := [name for name in names if name not in MODELS]:
        raise InputError(f"There is no model {unknown[0]!r}. Choose from {', '.join(MODELS)}.")
    return names


def _require_packages(names: list[str]) -> None:
    if not importlib.util.find_spec("torch"):
        raise InputError(f"Timing the models needs PyTorch: {install_command('torch')}")
    if any(map(needs_diffusers, names)) and not importlib.util.find_spec("diffusers"):
        raise InputError(
            "The diffusion models need diffusers. Pass --only transformer, or install it: "
            + install_command("diffusion")
        )


def _gpu_name() -> str:
    from trt_fuse.plugins.gpu import GpuUnavailable, current_gpu

    try:
        name = current_gpu().name
    except GpuUnavailable as error:
        raise InputError(f"Cannot time the models: {error}.") from None
    import torch

    if not torch.cuda.is_available():
        raise InputError(f"PyTorch {torch.__version__} can't use {name}. Install a CUDA build.")
    return name

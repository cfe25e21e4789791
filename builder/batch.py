"""From several ONNX files to their engines: gather, refuse, drop duplicates, build at once."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from trt_fuse.builder.artifacts.triton import TritonModel
from trt_fuse.builder.artifacts.triton_config import refuse_scalars
from trt_fuse.builder.artifacts.writer import Destination, require_writable
from trt_fuse.builder.common.child import Progress, no_progress
from trt_fuse.builder.common.open_model import load_with_outputs, scratch_folder
from trt_fuse.builder.common.paths import StrPath, as_paths, protect_inputs
from trt_fuse.builder.common.profile import resolve_profile
from trt_fuse.builder.common.results import BuildResult
from trt_fuse.builder.common.shapes import Shapes
from trt_fuse.builder.common.signature import model_inputs
from trt_fuse.builder.common.user_inputs import read_inputs
from trt_fuse.builder.kernels.loading import load_kernels
from trt_fuse.builder.options import BuildKeywords, BuildOptions, takes_options
from trt_fuse.builder.parallel.board import board_for
from trt_fuse.builder.parallel.builds import BuildOutcome, run_builds, scratch_in
from trt_fuse.builder.parallel.executor import find_venue
from trt_fuse.builder.parallel.naming import Signature, engine_names, share_shapes
from trt_fuse.builder.parallel.orders import Order, model_files
from trt_fuse.builder.parallel.portable import anchored
from trt_fuse.builder.parallel.shared_files import find_shared_files
from trt_fuse.builder.rewrite.fusions import starting_fusions
from trt_fuse.errors import InputError, TrtFuseError

_Refuse = Callable[[str, InputError], None]


@takes_options()
def build_all(
    models: Iterable[StrPath],
    output: StrPath | Sequence[StrPath] | None = None,
    *,
    jobs: int | None = None,
    ray: str | None = None,
    progress: Progress = no_progress,
    **keywords: Unpack[BuildKeywords],
) -> list[BuildResult | TrtFuseError]:
    """Does `build` for each model, `jobs` at a time, here or on the Ray cluster at `ray`.

    `output` is a folder, or a list with each model's engine; by default each is MODEL.engine.
    Returns each model's result or its error. Only what is wrong for all of them is raised.
    """
    options = BuildOptions.of(keywords)
    shapes = {"min": options.min_shapes, "opt": options.opt_shapes, "max": options.max_shapes}
    kernel_files, kept, inputs = options.kernels, options.outputs, options.inputs
    timing_cache, triton_repo, backend = options.timing_cache, options.triton_repo, options.backend
    loaded_kernels = load_kernels(kernel_files)
    starting_fusions(options.fusions, loaded_kernels)
    sources = as_paths(models)
    wanted = _wanted_engines(sources, output, triton_repo)
    distinct = {engine.name: engine for engine in wanted}
    venue = find_venue(backend, jobs, ray, progress)
    shared = find_shared_files(inputs, timing_cache, kernel_files, loaded_kernels, travel=bool(ray))
    board, outcomes = board_for(progress), dict[str, BuildOutcome]()

    def refuse(name: str, error: InputError) -> None:
        outcomes[name] = error
        board.ended(name, f"refused: {error}")

    def deliver(order: Order, built: BuildOutcome) -> BuildOutcome:
        try:
            destination = distinct[order.name].destination
            return built if isinstance(built, TrtFuseError) else destination.write(built)
        except TrtFuseError as error:
            return error

    with ExitStack() as cleanup:
        if isinstance(output, str | os.PathLike):
            scratch = cleanup.enter_context(scratch_in(Path(output)))
        else:
            scratch = cleanup.enter_context(scratch_folder())()
        written = [file for engine in distinct.values() for file in engine.destination.files]
        if timing_cache is not None:
            require_writable(Path(timing_cache), written)
            written.append(Path(timing_cache))

        progress("Reading the models", None)
        signatures = _signatures(distinct.values(), kept, refuse)
        for name in (name for name, signature in signatures.items() if signature is not None):
            protect_inputs(written, distinct[name].model, [*kernel_files, *as_paths(inputs or ())])
        common = options.settings() | {"backend": venue.backend.name, "cache": options.cache}
        orders = [
            Order(name, model_files(distinct[name].model), common | own)
            for name, own in _shapes_by_model(signatures, shapes, inputs, refuse).items()
        ]
        outcomes |= run_builds(orders, shared, venue, scratch, board, deliver)
    return [outcomes[engine.name] for engine in wanted]


@dataclass(frozen=True)
class _Wanted:
    name: str
    model: Path
    destination: Destination


def _wanted_engines(
    models: Sequence[Path], output: StrPath | Sequence[StrPath] | None, triton_repo: StrPath | None
) -> list[_Wanted]:
    if output is None:
        engines = [model.parent / f"{model.stem}.engine" for model in models]
    elif isinstance(output, str | os.PathLike):
        stems = engine_names([anchored(model) for model in models])
        engines = [Path(output, f"{stem}.engine") for stem in stems]
    elif len(engines := as_paths(output)) != len(models):
        raise InputError(f"{len(models)} models need as many engines, not {len(engines)}.")
    owners: dict[Path, Path] = {}
    for model, engine in zip(models, engines, strict=True):
        if anchored(first := owners.setdefault(anchored(engine), model)) != anchored(model):
            raise InputError(f"Both {first} and {model} would be built into {engine}. Rename one.")
    wanted = []
    names = engine_names([anchored(engine) for engine in engines])
    for name, model, engine in zip(names, models, engines, strict=True):
        triton = None if triton_repo is None else TritonModel(Path(triton_repo), name)
        wanted.append(_Wanted(name, model, Destination(engine, triton)))
    return wanted


def _signatures(
    engines: Iterable[_Wanted], outputs: Sequence[str] | None, refuse: _Refuse
) -> dict[str, Signature | None]:
    """By name, each model's inputs, or None if it is refused."""
    signatures: dict[str, Signature | None] = {}
    for engine in engines:
        try:
            graph = load_with_outputs(engine.model, outputs).proto.graph
            engine.destination.require_writable()
            if engine.destination.triton:
                refuse_scalars(graph)
            signatures[engine.name] = model_inputs(graph)
        except InputError as error:
            signatures[engine.name] = None
            refuse(engine.name, error)
    return signatures


def _shapes_by_model(
    signatures: Mapping[str, Signature | None],
    shapes: Mapping[str, Shapes],
    inputs: StrPath | None,
    refuse: _Refuse,
) -> dict[str, dict[str, Shapes]]:
    """For each model that they suit, `build`'s three keywords of shapes."""
    shares = {
        f"{level}_shapes": share_shapes(given, f"--{level}-shapes", signatures)
        for level, given in shapes.items()
    }
    suited = {}
    for name, signature in signatures.items():
        if signature is None:
            continue
        own = {keyword: share[name] for keyword, share in shares.items()}
        try:
            if inputs is not None:
                read_inputs(Path(inputs), signature)
            if inputs is None or any(own.values()):
                resolve_profile(signature, **own)
            suited[name] = own
        except InputError as error:
            refuse(name, error)
    return suited

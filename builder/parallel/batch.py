"""Implements `build_all`: validates several models, builds them in parallel and writes each."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from trt_fuse.builder.artifacts.triton import TritonModel
from trt_fuse.builder.artifacts.triton_config import refuse_scalars
from trt_fuse.builder.artifacts.writer import Destination, require_writable
from trt_fuse.builder.common.lora_inputs import own_inputs
from trt_fuse.builder.common.open_model import load_with_outputs, scratch_folder
from trt_fuse.builder.common.paths import StrPath, as_paths, protect_inputs
from trt_fuse.builder.common.user_inputs import settle_inputs
from trt_fuse.builder.options import BuildOptions
from trt_fuse.builder.parallel.builds import BuildOutcome, ParallelBuilder
from trt_fuse.builder.parallel.naming import Signature, engine_names, options_by_model
from trt_fuse.builder.parallel.paths import absolute, scratch_in
from trt_fuse.builder.parallel.requests import BuildRequest
from trt_fuse.errors import InputError, TrtFuseError


def build_models(
    builder: ParallelBuilder,
    models: Sequence[Path],
    output: StrPath | Sequence[StrPath] | None,
    options: BuildOptions,
) -> list[BuildOutcome]:
    """Returns each model's result or error. A model that is refused stops no other."""
    engines = _engine_paths(models, output)
    names = engine_names([absolute(engine) for engine in engines])
    model_of, repository = dict(zip(names, models, strict=True)), options.triton_repo
    destinations = {
        name: Destination(engine, TritonModel(repository, name) if repository else None)
        for name, engine in zip(names, engines, strict=True)
    }
    outcomes: dict[str, BuildOutcome] = {}

    def refuse(name: str, error: InputError) -> None:
        outcomes[name] = error
        builder.progress.ended(name, f"refused: {error}")

    def deliver(name: str, built: BuildOutcome) -> BuildOutcome:
        try:
            return built if isinstance(built, TrtFuseError) else destinations[name].write(built)
        except TrtFuseError as error:
            return error

    with ExitStack() as cleanup:
        if isinstance(output, str | os.PathLike):
            scratch = cleanup.enter_context(scratch_in(Path(output)))
        else:
            scratch = cleanup.enter_context(scratch_folder())()
        written = [file for destination in destinations.values() for file in destination.files]
        if options.timing_cache:
            require_writable(options.timing_cache, written)
            written.append(options.timing_cache)

        builder.progress("Reading the models", None)
        signatures: dict[str, Signature | None] = dict.fromkeys(names)
        for name, model in model_of.items():
            try:
                signatures[name] = _read_signature(model, destinations[name], options)
            except InputError as error:
                refuse(name, error)
            else:
                protect_inputs(written, model, options.input_files)
        requests = []
        for name, own in options_by_model(builder.options, signatures).items():
            try:
                inputs = signatures[name] or ()
                settle_inputs(inputs, own.requested_profiles, options.inputs, bool(own.profiles))
                requests.append(BuildRequest(name, model_of[name], own))
            except InputError as error:
                refuse(name, error)
        outcomes |= builder.run(requests, scratch, deliver)
    return [outcomes[name] for name in names]


def _engine_paths(models: Sequence[Path], output: StrPath | Sequence[StrPath] | None) -> list[Path]:
    if output is None:
        engines = [model.parent / f"{model.stem}.engine" for model in models]
    elif isinstance(output, str | os.PathLike):
        stems = engine_names([absolute(model) for model in models])
        engines = [Path(output, f"{stem}.engine") for stem in stems]
    elif len(engines := as_paths(output)) != len(models):
        raise InputError(f"{len(models)} models need as many engines, not {len(engines)}.")
    owners: dict[Path, Path] = {}
    for model, engine in zip(models, engines, strict=True):
        if absolute(first := owners.setdefault(absolute(engine), model)) != absolute(model):
            raise InputError(f"Both {first} and {model} would be built into {engine}. Rename one.")
    return engines


def _read_signature(model: Path, destination: Destination, options: BuildOptions) -> Signature:
    """Returns a model's inputs. Refuses one that doesn't load, or whose files can't be written."""
    proto = load_with_outputs(model, options.outputs).proto
    destination.require_writable()
    if destination.triton:
        refuse_scalars(proto.graph)
    return own_inputs(proto)

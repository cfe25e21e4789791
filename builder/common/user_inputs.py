"""Reads the user's own inputs: an .npz archive, or JSON as Polygraphy saves it."""

import io
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_fuse.builder.common.paths import input_files
from trt_fuse.builder.common.profile import (
    Profile,
    profile_around,
    require_within,
    resolve_profiles,
)
from trt_fuse.builder.common.shapes import RequestedProfile, spell_shape
from trt_fuse.builder.common.signature import ModelInput, Tensors, is_float
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.io.file_formats import LFS_POINTER, LFS_REMEDY

_FORMATS = "Pass an .npz file from numpy.savez, or JSON from `polygraphy run --save-inputs`."


def settle_inputs(
    inputs: Sequence[ModelInput],
    requested: Sequence[RequestedProfile],
    path: Path | None,
    numbered: bool,
) -> tuple[tuple[Profile, ...], list[Tensors]]:
    """Returns the profiles, and the user's own inputs if `path` names any."""
    feeds = [] if path is None else read_inputs(path, inputs)
    if feeds and not requested:
        return (profile_around(inputs, feeds),), feeds
    profiles = resolve_profiles(inputs, requested, numbered)
    require_within(profiles, feeds, numbered)
    return profiles, feeds


def read_inputs(path: Path, inputs: Sequence[ModelInput]) -> list[Tensors]:
    """Returns one or more feeds, each with every input in the model's own type."""
    files = input_files(path)
    if not files:
        raise InputError(f"Cannot use the inputs in {path}: it has no .json files. {_FORMATS}")
    return [feed for file in files for feed in _read_file(file, inputs)]


def _read_file(path: Path, inputs: Sequence[ModelInput]) -> list[Tensors]:
    try:
        if path.is_char_device():  # /dev/zero would never end
            raise InputError(f"it is a device. {_FORMATS}")
        return [_conform(feed, inputs) for feed in _decode(path.read_bytes())]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {_FORMATS}") from error
    except InputError as error:
        raise InputError(f"Cannot use the inputs in {path}: {error}") from error


def _decode(content: bytes) -> list[Mapping[str, Any]]:
    if not content.strip():
        raise InputError(f"the file is empty. {_FORMATS}")
    if content.startswith(LFS_POINTER):
        raise InputError(f"it is a Git LFS pointer. {LFS_REMEDY}.")
    if content.startswith(np.lib.format.MAGIC_PREFIX):
        raise InputError(f"an .npy file doesn't name its array. {_FORMATS}")
    decoded = _decode_npz(content) if content.startswith(b"PK") else _decode_json(content)
    feeds = decoded if isinstance(decoded, list) else [decoded]
    if not feeds or not all(isinstance(feed, Mapping) for feed in feeds):
        raise InputError(f"it doesn't map the inputs' names to arrays. {_FORMATS}")
    return feeds


def _decode_npz(content: bytes) -> Tensors:
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as archive:
            return dict(archive)
    except Exception as error:  # zipfile, zlib and NumPy each have their own
        raise InputError(
            f"it is damaged, or holds more than numbers ({error}). {_FORMATS}"
        ) from error


def _decode_json(content: bytes) -> Any:
    from polygraphy.json import from_json
    from polygraphy.logger import G_LOGGER

    try:
        json.loads(content, object_pairs_hook=_refuse_repeats)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON ({error}). {_FORMATS}") from error
    try:
        with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1):
            return from_json(content)
    except Exception as error:
        raise InputError(f"an array in it can't be decoded ({error}). {_FORMATS}") from error


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise InputError(f"it gives {name!r} twice. Keep one.")


def _conform(feed: Mapping[str, Any], inputs: Sequence[ModelInput]) -> Tensors:
    names = [i.name for i in inputs]
    if set(feed) != set(names):
        raise InputError(
            f"it holds {', '.join(map(repr, feed)) or 'nothing'}, but the model's inputs are "
            f"{', '.join(map(repr, names))}. Give exactly those."
        )
    return {i.name: _as_input(feed[i.name], i) for i in inputs}


def _as_input(value: Any, model_input: ModelInput) -> NDArray[Any]:
    name, dtype = model_input.name, model_input.dtype
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name!r} is not an array ({error}). Save it as one.") from error
    if array.dtype == np.dtype("V2") and dtype.name == "bfloat16":  # as NumPy saves BF16
        array = array.view(dtype).astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name!r} holds something other than numbers. Save it as {dtype}.")
    if not model_input.accepts(array.shape):
        raise InputError(
            f"{name!r} has shape {spell_shape(array.shape)}, but the model declares "
            f"{spell_shape(model_input.dims)}. Match its rank and its fixed sizes."
        )
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    # A float may round, but not overflow.
    kept = np.isfinite(converted) == np.isfinite(array) if is_float(dtype) else converted == array
    if not kept.all():
        raise InputError(
            f"{name!r} holds {array[~kept].flat[0]}, which the model's {dtype} can't. "
            f"Save it as {dtype}."
        )
    return converted

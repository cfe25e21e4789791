"""Loads a model so that its weights stay out of memory.

A build keeps several rewrites of a model at once, and hands copies to ONNX Runtime and TensorRT.
They can all share one file of weights, where each would otherwise hold its own.
"""

import functools
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import onnx

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.external_data import byte_size, is_external, refer_to
from trt_fuse.graph_passes.model_io import Model, load_model
from trt_fuse.graph_passes.proto_walk import all_tensors
from trt_fuse.graph_passes.pruning import keep_outputs

_WORTH_A_FILE_BYTES = 32 << 20
_PAGE_BYTES = 4096  # ONNX Runtime maps a tensor that starts on a page
_FILE_NAME = "weights"


def load_with_outputs(path: Path, outputs: Collection[str] | None) -> Model:
    model = load_model(path)
    keep_outputs(model.proto, outputs)
    return model


@contextmanager
def open_model(path: Path, outputs: Collection[str] | None = None) -> Iterator[Model]:
    """The model, with only `outputs` if they are given, is usable until the block ends."""
    model = load_with_outputs(path, outputs)
    with ExitStack() as cleanup:
        if _is_worth_moving(model.proto):
            with suppress(OSError):  # without room for the file, it only takes more memory
                folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="trt-fuse-"))
                model = _moved_to(Path(folder), model.proto)
        yield model


@contextmanager
def scratch_folder() -> Iterator[Callable[[], Path]]:
    """The folder is made on first use: most commands work on a machine that has none to give."""
    with ExitStack() as cleanup:

        @functools.cache
        def folder() -> Path:
            try:
                return Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="trt-fuse-")))
            except OSError as error:
                raise InputError(
                    f"Cannot make a temporary folder: {error.strerror}. Set TMPDIR to another."
                ) from error

        yield folder


def _is_worth_moving(proto: onnx.ModelProto) -> bool:
    """A model has one folder, so one that has external data already is left as it is."""
    is_large = sum(map(byte_size, _large_weights(proto))) >= _WORTH_A_FILE_BYTES
    return is_large and not any(map(is_external, all_tensors(proto)))


def _large_weights(proto: onnx.ModelProto) -> list[onnx.TensorProto]:
    raw = (tensor for tensor in proto.graph.initializer if tensor.HasField("raw_data"))
    return [tensor for tensor in raw if byte_size(tensor) > _PAGE_BYTES]


def _moved_to(folder: Path, proto: onnx.ModelProto) -> Model:
    weights, offsets = _large_weights(proto), []
    try:
        with (folder / _FILE_NAME).open("wb") as file:
            for tensor in weights:
                offsets.append(file.seek(file.tell() + -file.tell() % _PAGE_BYTES))
                file.write(tensor.raw_data)
    except OSError:
        (folder / _FILE_NAME).unlink(missing_ok=True)  # the engine may need the room
        raise
    for tensor, offset in zip(weights, offsets, strict=True):
        refer_to(tensor, _FILE_NAME, offset)
    # Protobuf frees a message's memory only all at once.
    return Model(onnx.ModelProto.FromString(proto.SerializeToString()), folder)

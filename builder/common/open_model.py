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

from trt_fuse.files import temporary_folder
from trt_fuse.graph_passes.io import external_data
from trt_fuse.graph_passes.io.external_data import byte_size, extent_of, is_external
from trt_fuse.graph_passes.io.model_io import Model, load_model, raw_bytes
from trt_fuse.graph_passes.io.proto_walk import all_tensors, model_bodies, model_nodes
from trt_fuse.graph_passes.ir.pruning import keep_outputs
from trt_fuse.graph_passes.view import copy_of

_WORTH_A_FILE_BYTES = 32 << 20
_FILE_NAME = "weights"


class _Moved(Model):
    """A model whose inline weights have been moved to a temporary file."""


def load_with_outputs(path: Path, outputs: Collection[str] | None) -> Model:
    model = load_model(path)
    keep_outputs(model.proto, outputs)
    return model


@contextmanager
def open_model(path: Path, outputs: Collection[str] | None = None) -> Iterator[Model]:
    """Loads a model, with only `outputs` if given. It is usable until the block ends."""
    model = load_with_outputs(path, outputs)
    with ExitStack() as cleanup:
        if _is_worth_moving(model.proto):
            with suppress(OSError):  # without room for the file, it only takes more memory
                folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="trt-fuse-"))
                model = _moved_to(Path(folder), model.proto)
        yield model


def stored_like(opened: Model, rewritten: Model) -> Model:
    """Returns `rewritten` ready to save: with its weights inline, if the user's file had them so.

    `opened` is what `open_model` gave.
    """
    if not isinstance(opened, _Moved):
        return rewritten
    model = copy_of(rewritten)
    for tensor in filter(is_external, all_tensors(model.proto)):
        external_data.inline(tensor, extent_of(tensor, model.folder))
    return model


@contextmanager
def scratch_folder() -> Iterator[Callable[[], Path]]:
    """Yields a function that makes a temporary folder on first use. Most commands need none."""
    with ExitStack() as cleanup:
        yield functools.cache(lambda: temporary_folder(cleanup))


def _is_worth_moving(proto: onnx.ModelProto) -> bool:
    """Whether the weights are large and all inline. A model has only one folder for data."""
    is_large = sum(map(byte_size, _large_weights(proto))) >= _WORTH_A_FILE_BYTES
    return is_large and not any(map(is_external, all_tensors(proto)))


def _large_weights(proto: onnx.ModelProto) -> list[onnx.TensorProto]:
    tensors = [t for graph in (proto.graph, *model_bodies(proto)) for t in graph.initializer]
    constants = (node for node in model_nodes(proto) if node.op_type == "Constant")
    tensors += [a.t for node in constants for a in node.attribute if a.HasField("t")]
    numbers = (tensor for tensor in tensors if tensor.data_type != onnx.TensorProto.STRING)
    return [tensor for tensor in numbers if byte_size(tensor) > external_data.PAGE_BYTES]


def _moved_to(folder: Path, proto: onnx.ModelProto) -> Model:
    weights, offsets = _large_weights(proto), []
    try:
        with (folder / _FILE_NAME).open("wb") as file:
            for tensor in weights:
                offsets.append(external_data.next_page(file))
                file.write(raw_bytes(tensor, folder))
    except OSError:
        (folder / _FILE_NAME).unlink(missing_ok=True)  # the engine may need the room
        raise
    for tensor, offset in zip(weights, offsets, strict=True):
        external_data.refer_to(tensor, _FILE_NAME, offset)
    # Protobuf frees a message's memory only all at once.
    return _Moved(onnx.ModelProto.FromString(proto.SerializeToString()), folder)

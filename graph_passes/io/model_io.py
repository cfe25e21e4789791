"""Loads and saves ONNX models of any size, leaving big external tensors on disk."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, EncodeError
from numpy.typing import NDArray

from trt_fuse.errors import InputError
from trt_fuse.files import staged_files
from trt_fuse.graph_passes.io import external_data, model_limits
from trt_fuse.graph_passes.io.axis_names import clear_placeholders
from trt_fuse.graph_passes.io.external_data import Extent, byte_size, extent_of, is_external
from trt_fuse.graph_passes.io.file_formats import HEAD_BYTES, other_format
from trt_fuse.graph_passes.io.proto_walk import all_tensors, all_text, nested_nodes

# Shape inference and the matchers read shapes, axes and scalars, so those stay in the proto.
_INLINE_BYTES = 1024
_COPY_AGAIN = "Download, copy or export it again."


@dataclass(frozen=True)
class Model:
    """An ONNX model whose big tensors may be references to files under `folder`."""

    proto: onnx.ModelProto
    folder: Path


def load_model(path: Path) -> Model:
    """Reads a model and checks its files. Any fault in them is an InputError.

    Axes with a placeholder for a name, such as "-1", come back anonymous.
    """
    with _explained(f"Cannot load {path}"):
        try:
            proto = _parse(path)
            model_limits.check_limits(proto)
            _check_contents(proto)
            clear_placeholders(proto)
            return Model(proto, _attach_external_data(proto, path))
        except FileNotFoundError as error:
            cause = "it is a broken link" if path.is_symlink() else "there is no such file"
            raise InputError(f"{cause}. Check the path.") from error
        except OSError as error:
            raise InputError(f"{error.strerror}. Check the path and its permissions.") from error


def read_tensor(tensor: onnx.TensorProto, folder: Path) -> NDArray[Any]:
    """Returns a tensor's values, wherever they are stored. `tensor` is left as it is."""
    with _explained(f"Cannot read tensor {tensor.name!r}"):
        if is_external(tensor):
            extent = extent_of(tensor, folder)
            _check_files([extent])
            dtype, count = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type), prod(tensor.dims)
            if count > _INLINE_BYTES and count * dtype.itemsize == extent.length:  # not packed
                data = np.fromfile(extent.file, np.uint8, extent.length, offset=extent.offset)
                return data.view(dtype).reshape(tensor.dims)  # through a proto, it is copied twice
            tensor = onnx.TensorProto(
                name=tensor.name, dims=tensor.dims, data_type=tensor.data_type
            )
            external_data.inline(tensor, extent)
        return _values(tensor)


def save_model(model: Model, path: Path) -> None:
    """Writes `path`, with `path`.data if the model has external data or passes 2 GB.

    The two are replaced together, as `staged_files` describes. `model` stays usable, also when it
    is saved over the files that it was loaded from.
    """
    with staged_files() as stage:
        stage_model(model, path, stage)


def stage_model(model: Model, path: Path, stage: Callable[[Path], Path]) -> None:
    """Saves a model as part of a larger set of `staged_files`."""
    with _explained(f"Cannot save {path}"):
        sources = _check_files(
            extent_of(tensor, model.folder)
            for tensor in all_tensors(model.proto)
            if is_external(tensor)
        )
        if _is_among(path, sources):
            raise InputError("that file holds the model's weights. Choose another path.")
    draft = stage(path)
    content = None if sources else _serialize(model.proto)
    if content is None:
        data_path = path.with_name(f"{path.name}.data")
        content = _serialize(_write_data(model, sources, data_path, stage(data_path)))
    if content is None:
        raise InputError(
            f"Cannot save {path}: the graph passes protobuf's 2 GB limit even without its "
            "weights. Split the model."
        )
    draft.write_bytes(content)


@contextmanager
def _explained(context: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{context}: {error}") from error


def _parse(path: Path) -> onnx.ModelProto:
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        example = min(path.glob("*.onnx"), default=None)
        hint = f", such as {example}" if example else ""
        raise InputError(f"it is a folder. Pass an .onnx file{hint}.")
    if not stat.S_ISREG(status.st_mode):
        raise InputError("it is a device or a pipe. Save the model to a file and pass that.")
    if status.st_size == 0:
        raise InputError(f"the file is empty. {_COPY_AGAIN}")
    try:
        if status.st_size > model_limits.MAX_FILE_BYTES:
            raise InputError(
                f"it has {status.st_size:,} bytes, and an ONNX file is limited to 2 GB. "
                "Export it with its weights as external data, which has no limit."
            )
        return _decode(path.read_bytes())
    except InputError:
        with path.open("rb") as file:
            found = other_format(file.read(HEAD_BYTES))
        if found is None:
            raise
        name, remedy = found
        raise InputError(f"it is {name}, not an ONNX model. {remedy}.") from None


def _decode(content: bytes) -> onnx.ModelProto:
    proto = onnx.ModelProto()
    try:
        proto.ParseFromString(content)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise InputError(model_limits.TOO_DEEP) from error
        # Every exporter writes ir_version, field 1, first.
        cause = (
            "truncated or damaged" if content[:1] == b"\x08" else "damaged, or not an ONNX model"
        )
        raise InputError(f"the file is {cause}. {_COPY_AGAIN}") from error

    # A file that is cut between two fields still parses. The opsets come after the graph.
    if not proto.HasField("graph"):
        raise InputError(f"it has no graph, so it is truncated or not an ONNX model. {_COPY_AGAIN}")
    imported = {opset.domain or "ai.onnx" for opset in proto.opset_import}
    used = {node.domain or "ai.onnx" for node in nested_nodes(proto.graph.node)} or {"ai.onnx"}
    if missing := used - imported:
        raise InputError(
            f"it imports no opset for the domain {min(missing, key=str)!r}, so it is truncated "
            f"or was written incompletely. {_COPY_AGAIN}"
        )
    return proto


def _check_contents(proto: onnx.ModelProto) -> None:
    for text in all_text(proto):
        if isinstance(text, bytes):
            raise InputError(
                f"it holds {text[:60]!r}, which is not UTF-8, so it is damaged. {_COPY_AGAIN}"
            )
    for tensor in all_tensors(proto):
        if is_external(tensor):
            continue
        if tensor.HasField("raw_data"):
            external_data.check_length(tensor, len(tensor.raw_data))
        else:
            _values(tensor)


def _values(tensor: onnx.TensorProto) -> NDArray[Any]:
    byte_size(tensor)  # refuses negative lengths, which NumPy would fill in, and unknown types
    try:
        return np.asarray(onnx.numpy_helper.to_array(tensor))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the data of tensor {tensor.name!r} doesn't fit its type and shape ({error}). "
            "Export the model again."
        ) from error


def _attach_external_data(proto: onnx.ModelProto, path: Path) -> Path:
    """Checks every reference, inlines the tiny ones and returns the folder for the others.

    Runtimes refuse links, so the others are made to name the real files.
    """
    folder = _real(path.parent)
    references = [(t, extent_of(t, folder)) for t in all_tensors(proto) if is_external(t)]
    real_files = {file: _real(file) for file in dict.fromkeys(e.file for _, e in references)}
    # In a Hugging Face cache, the model and its data are both links into one folder of blobs.
    store = _real(path).parent
    for file, real_file in real_files.items():
        if not real_file.is_relative_to(folder) and real_file.parent != store:
            raise external_data.outside_folder(f"{file}, a link to {real_file},")
    _check_files(extent for _, extent in references)

    root = Path(os.path.commonpath([folder, *real_files.values()]))
    locations = {file: str(real_file.relative_to(root)) for file, real_file in real_files.items()}
    for tensor, extent in references:
        if extent.length <= _INLINE_BYTES:
            external_data.inline(tensor, extent)
        else:
            external_data.refer_to(tensor, locations[extent.file], extent.offset)
    return root


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises RuntimeError on a loop of links


def _check_files(extents: Iterable[Extent]) -> list[Path]:
    ends: dict[Path, int] = {}
    for extent in extents:
        ends[extent.file] = max(ends.get(extent.file, 0), extent.offset + extent.length)
    for file, end in ends.items():
        external_data.check_file(file, end)
    return list(ends)


def _is_among(path: Path, files: list[Path]) -> bool:
    return _real(path) in map(_real, files)


def _serialize(proto: onnx.ModelProto) -> bytes | None:
    """Returns None for a model that protobuf couldn't read back."""
    try:
        content: bytes = proto.SerializeToString()
    except (EncodeError, ValueError):
        return None
    return content if len(content) <= model_limits.MAX_FILE_BYTES else None


def _write_data(model: Model, sources: list[Path], final: Path, draft: Path) -> onnx.ModelProto:
    """Writes the model's big tensors to `draft`. Returns a proto that finds them in `final`."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    offsets: dict[Extent, int] = {}  # tied weights share their bytes, and still do afterwards
    replaced = {source for source in sources if _is_among(final, [source])}
    with draft.open("wb") as data:
        if replaced:
            # Whatever else reads this file, `model` included, still finds its bytes in place.
            external_data.append(Extent(final, 0, final.stat().st_size), data)

        for tensor in all_tensors(proto):
            if is_external(tensor):
                extent = extent_of(tensor, model.folder)
                if extent.length <= _INLINE_BYTES:
                    external_data.inline(tensor, extent)
                    continue
                if extent.file in replaced:
                    offsets[extent] = extent.offset
                elif extent not in offsets:
                    offsets[extent] = external_data.next_page(data)
                    external_data.append(extent, data)
                external_data.refer_to(tensor, final.name, offsets[extent])
            elif tensor.data_type != onnx.TensorProto.STRING and byte_size(tensor) > _INLINE_BYTES:
                offset = external_data.next_page(data)
                data.write(raw_bytes(tensor, model.folder))
                external_data.refer_to(tensor, final.name, offset)
    return proto


def raw_bytes(tensor: onnx.TensorProto, folder: Path) -> bytes:
    if not tensor.HasField("raw_data"):
        tensor = onnx.numpy_helper.from_array(read_tensor(tensor, folder))
    return bytes(tensor.raw_data)

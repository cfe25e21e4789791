"""Finds, checks, reads and copies the bytes of tensors that are stored outside the model file."""

import errno
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx

from trt_fuse.errors import InputError, on_os_error
from trt_fuse.graph_passes.io.file_formats import HEAD_BYTES, LFS_POINTER, LFS_REMEDY
from trt_fuse.graph_passes.io.proto_walk import all_tensors

PAGE_BYTES = 4096
_COPY_CHUNK_BYTES = 16 << 20
_NO_KERNEL_COPY = (errno.EXDEV, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM)
_PACKED_BITS = {
    **dict.fromkeys(("INT2", "UINT2"), 2),
    **dict.fromkeys(("INT4", "UINT4", "FLOAT4E2M1"), 4),
    **dict.fromkeys(("FLOAT6E2M3", "FLOAT6E3M2"), 6),
}
_EXPORT_AGAIN = "The file is damaged: export it again."


@dataclass(frozen=True)
class Extent:
    """The location of one tensor's bytes."""

    file: Path
    offset: int
    length: int


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def byte_size(tensor: onnx.TensorProto) -> int:
    """Returns the size of the tensor's raw data, from its type and shape."""
    try:
        bits = 8 * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    except KeyError:
        raise InputError(
            f"tensor {tensor.name!r} has the unknown type {tensor.data_type}. "
            "Upgrade the onnx package, or export the model again."
        ) from None
    if any(size < 0 for size in tensor.dims):
        raise InputError(f"tensor {tensor.name!r} has shape {list(tensor.dims)}. {_EXPORT_AGAIN}")
    bits = _PACKED_BITS.get(onnx.TensorProto.DataType.Name(tensor.data_type), bits)
    return (math.prod(tensor.dims) * bits + 7) // 8


def check_length(tensor: onnx.TensorProto, length: int) -> None:
    if length != (expected := byte_size(tensor)):
        raise InputError(
            f"tensor {tensor.name!r} has a length of {length:,} bytes, but its type and shape "
            f"{list(tensor.dims)} need {expected:,}. {_EXPORT_AGAIN}"
        )


def extent_of(tensor: onnx.TensorProto, folder: Path) -> Extent:
    """Parses an external tensor's reference, without touching the file system."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location")
    if not location or "\0" in location:
        raise InputError(f"tensor {tensor.name!r} names no external data file. {_EXPORT_AGAIN}")
    relative = Path(os.path.normpath(location))
    if relative.is_absolute() or ".." in relative.parts:
        raise outside_folder(location)
    if tensor.data_type == onnx.TensorProto.STRING:
        raise InputError(f"the strings of {tensor.name!r} can't be external data. {_EXPORT_AGAIN}")

    def number(key: str) -> int:
        text = entries.get(key, "0")
        if not (text.isascii() and text.isdigit() and len(text) < 20):
            raise InputError(
                f"tensor {tensor.name!r} has {text!r} as its external data {key}. {_EXPORT_AGAIN}"
            )
        return int(text)

    if length := number("length"):  # optional, and ONNX Runtime reads 0 as not given
        check_length(tensor, length)
    return Extent(folder / relative, number("offset"), byte_size(tensor))


def stored_tensors(model: Path) -> tuple[onnx.ModelProto, list[onnx.TensorProto]]:
    """Parses a model, and lists its external tensors. `load_model` would inline the smallest."""
    proto = onnx.ModelProto.FromString(model.read_bytes())
    return proto, list(filter(is_external, all_tensors(proto)))


def data_files(model: Path) -> set[Path]:
    return {extent_of(tensor, model.parent).file for tensor in stored_tensors(model)[1]}


def next_page(file: BinaryIO) -> int:
    """Seeks to a page boundary, where runtimes can map a tensor and copies can share its blocks."""
    return file.seek(-file.tell() % PAGE_BYTES, os.SEEK_CUR)


def outside_folder(location: str) -> InputError:
    return InputError(
        f"its external data {location} is not a path inside the model's folder, and is not read. "
        "Keep the data itself beside the model, named by a relative path."
    )


def check_file(file: Path, needed_bytes: int) -> None:
    """Raises InputError unless `file` is readable data of at least `needed_bytes`."""
    subject = f"its external data file {file}"
    with on_os_error(f"{subject} can't be read", "Check its name and permissions."):
        if not file.is_file():
            raise InputError(
                f"{subject} is missing. Copy it there from where the model came from, "
                "under that name."
            )
        size = file.stat().st_size
        with file.open("rb") as data:
            head = data.read(HEAD_BYTES)
    if head.startswith(LFS_POINTER):
        raise InputError(f"{subject} is a Git LFS pointer. {LFS_REMEDY}.")
    if size < needed_bytes:
        raise _too_short(file, size, needed_bytes)


def _too_short(file: Path, size: int, needed_bytes: int) -> InputError:
    return InputError(
        f"its external data file {file} is truncated, or belongs to another model: it has "
        f"{size:,} bytes and needs {needed_bytes:,}. Download or copy it again."
    )


def refer_to(tensor: onnx.TensorProto, location: str, offset: int) -> None:
    """Makes `tensor` a reference to its bytes, which lie in `location` at `offset`."""
    if location.encode(errors="replace").decode() != location:
        raise InputError(
            f"ONNX can't refer to {location!r}, because that name is not UTF-8. Choose another."
        )
    length = byte_size(tensor)
    for field, _ in tensor.ListFields():
        if field.name.endswith("_data"):
            tensor.ClearField(field.name)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def inline(tensor: onnx.TensorProto, extent: Extent) -> None:
    """Makes `tensor` hold the bytes that it referred to."""
    with extent.file.open("rb") as data:
        data.seek(extent.offset)
        tensor.raw_data = data.read(extent.length)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def append(extent: Extent, target: BinaryIO) -> None:
    """Copies `extent` to `target`'s position, without holding it in memory."""
    target.flush()
    start, done = target.tell(), 0
    with extent.file.open("rb", buffering=0) as source:
        while done < extent.length:
            count = min(extent.length - done, _COPY_CHUNK_BYTES)
            copied = _copy(
                source.fileno(), target.fileno(), count, extent.offset + done, start + done
            )
            if copied == 0:
                raise _too_short(extent.file, extent.offset + done, extent.offset + extent.length)
            done += copied
    target.seek(start + done)


def _copy(source: int, target: int, count: int, source_offset: int, target_offset: int) -> int:
    # The kernel's copy skips user space, and on XFS and Btrfs shares the blocks instead.
    if hasattr(os, "copy_file_range"):
        try:
            if copied := os.copy_file_range(source, target, count, source_offset, target_offset):
                return copied
        except OSError as error:
            if error.errno not in _NO_KERNEL_COPY:
                raise
    return os.pwrite(target, os.pread(source, count, source_offset), target_offset)

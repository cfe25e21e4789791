"""Reads and converts constants one at a time, so that no model has to fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import NDArray

from trt_fuse.errors import TrtFuseError, on_os_error
from trt_fuse.graph_passes.io import external_data
from trt_fuse.graph_passes.io.external_data import extent_of, is_external
from trt_fuse.graph_passes.io.model_io import Model, read_tensor
from trt_fuse.graph_passes.io.proto_walk import all_tensors
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph
from trt_fuse.graph_passes.precision.formats import Format

_FILE_NAME = "converted_weights"
_ADDED_FILE_NAME = "added_weights"
_CHUNK = 1 << 16


@dataclass(frozen=True)
class ConstantStats:
    lowest: float
    highest: float
    is_whole: bool  # no value has a fraction

    @classmethod
    def of(cls, values: NDArray[Any]) -> "ConstantStats":
        if not values.size:
            return cls(0, 0, is_whole=True)
        flat = values.reshape(-1)
        # In chunks, so that learned weights are ruled out by their first few values.
        chunks = (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))
        is_whole = all((np.floor(chunk) == chunk).all() for chunk in chunks)
        return cls(float(flat.min()), float(flat.max()), is_whole)

    @property
    def peak(self) -> float:
        """The largest magnitude, or NaN if there is one."""
        return max(-self.lowest, self.highest)


def fp32_constants(graph: Graph) -> dict[str, onnx.TensorProto]:
    found = {tensor.name: tensor for tensor in graph.proto.initializer}
    found |= {
        n.output.name: n.attrs["value"]
        for n in graph.nodes
        if n.op == "Constant" and "value" in n.attrs
    }
    return {name: tensor for name, tensor in found.items() if tensor.data_type == dtypes.FP32}


def constant_stats(graph: Graph) -> dict[str, ConstantStats]:
    """Describes each FP32 tensor that is known before the model runs."""
    tensors = fp32_constants(graph)
    for node in graph.nodes:
        if (
            node.op == "ConstantOfShape"
            and node.output.dtype == dtypes.FP32
            and "value" in node.attrs
        ):
            tensors[node.output.name] = node.attrs["value"]
    folder = graph.context.folder
    stored = {name: ConstantStats.of(read_tensor(t, folder)) for name, t in tensors.items()}
    return stored | {
        name: ConstantStats.of(value.constant)
        for name, value in graph.values.items()
        if value.dtype == dtypes.FP32 and value.constant is not None
    }


def store(model: Model, tensors: Sequence[onnx.TensorProto], target: Format, folder: Path) -> Model:
    """Converts `tensors`, which are part of `model`. A model has one folder, so all of its
    external data goes to a file in `folder`."""
    chosen = {id(tensor) for tensor in tensors}
    with _weights_file(folder / _FILE_NAME) as file:
        for tensor in all_tensors(model.proto):
            if is_external(tensor):
                offset = external_data.next_page(file)
                if id(tensor) in chosen:
                    file.write(_converted(tensor, model.folder, target))
                    tensor.data_type = target.onnx_type
                else:
                    external_data.append(extent_of(tensor, model.folder), file)
                external_data.refer_to(tensor, _FILE_NAME, offset)
            elif id(tensor) in chosen:
                tensor.raw_data = _converted(tensor, model.folder, target)
                tensor.ClearField("float_data")
                tensor.data_type = target.onnx_type
    return Model(model.proto, folder)


def _converted(tensor: onnx.TensorProto, folder: Path, target: Format) -> bytes:
    return read_tensor(tensor, folder).astype(target.dtype).tobytes()


class Appender:
    """Adds initializers to a model: to a file if it has external data, and else inline."""

    def __init__(self, model: Model, file: BinaryIO | None) -> None:
        self.model, self._file = model, file
        self.offsets: list[tuple[onnx.TensorProto, int]] = []

    def add(self, name: str, values: NDArray[Any]) -> onnx.TensorProto:
        dtype = onnx.helper.np_dtype_to_tensor_dtype(values.dtype)
        tensor: onnx.TensorProto = self.model.proto.graph.initializer.add(
            name=name, dims=values.shape, data_type=dtype
        )
        if self._file and values.nbytes > external_data.PAGE_BYTES:
            self.offsets.append((tensor, external_data.next_page(self._file)))
            self._file.write(values.tobytes())
        else:
            tensor.raw_data = values.tobytes()
        return tensor


@contextmanager
def appending(model: Model, scratch: Callable[[], Path]) -> Iterator[Appender]:
    """Yields an Appender. Its `model` is complete after the block, with its data in `scratch()`.

    Only the external data that is still in use by then is copied there.
    """
    if not any(map(is_external, all_tensors(model.proto))):
        yield Appender(model, None)
        return
    folder = scratch()
    with _weights_file(folder / _ADDED_FILE_NAME) as file:
        appender = Appender(model, file)
        yield appender
        for tensor in (
            filter(is_external, all_tensors(model.proto)) if model.folder != folder else ()
        ):
            offset = external_data.next_page(file)
            external_data.append(extent_of(tensor, model.folder), file)
            appender.offsets.append((tensor, offset))
    for tensor, offset in appender.offsets:
        external_data.refer_to(tensor, _ADDED_FILE_NAME, offset)
    appender.model = Model(model.proto, folder)


@contextmanager
def _weights_file(path: Path) -> Iterator[BinaryIO]:
    failure = f"Cannot keep the converted weights in {path.parents[1]}"
    remedy = "Free some space, or set TMPDIR to another folder."
    with on_os_error(failure, remedy, TrtFuseError), path.open("wb") as file:
        yield file

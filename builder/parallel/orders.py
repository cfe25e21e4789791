"""One engine that is wanted, and which of several are the same."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from trt_fuse.builder.cache.model_digest import digest_model
from trt_fuse.builder.common.paths import file_digest
from trt_fuse.builder.options import BuildOptions
from trt_fuse.builder.parallel.portable import anchored
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.io.external_data import byte_size, extent_of, is_external
from trt_fuse.graph_passes.io.proto_walk import all_tensors


@dataclass(frozen=True)
class ModelFiles:
    path: Path
    data: Sequence[Path]
    weight_bytes: int


@dataclass(frozen=True)
class Order:
    name: str
    model: ModelFiles
    options: Mapping[str, Any]  # the keywords of `build` that name no file


def model_files(path: Path) -> ModelFiles:
    """Of a model that loads. From the file: a loaded model forgets its smallest tensors' files."""
    model = anchored(path)
    tensors = list(all_tensors(onnx.ModelProto.FromString(model.read_bytes())))
    data = {extent_of(tensor, model.parent).file for tensor in tensors if is_external(tensor)}
    return ModelFiles(model, sorted(data), sum(map(byte_size, tensors)))


def grouped_by_content(orders: Sequence[Order], inputs: Path | None) -> list[list[Order]]:
    """One build serves each group. Only models of equal size have their weights read."""
    groups = []
    for alike in _grouped(orders, lambda order: (order.model.weight_bytes, order.options)):
        groups += _grouped(alike, lambda order: _content(order, inputs)) if alike[1:] else [alike]
    return groups


def _content(order: Order, inputs: Path | None) -> object:
    model, options = order.model.path, order.options
    try:
        outline = digest_model(model, BuildOptions(**options, inputs=inputs), file_digest(model))
        return outline.graph, [file_digest(model.parent / name) for name in outline.data_files]
    except (OSError, InputError):  # its build will say what is wrong
        return order.name


def _grouped(orders: Iterable[Order], key: Callable[[Order], object]) -> list[list[Order]]:
    groups = defaultdict(list)
    for order in orders:
        groups[json.dumps(key(order), sort_keys=True)].append(order)
    return list(groups.values())

"""Describes one of several builds, and finds the builds that would give the same engine."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable

from trt_fuse.builder.cache.model_digest import digest_model
from trt_fuse.builder.common.paths import StrPath, file_digest
from trt_fuse.builder.options import BuildOptions
from trt_fuse.builder.parallel.paths import absolute
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.io.external_data import byte_size, extent_of, stored_tensors
from trt_fuse.graph_passes.io.proto_walk import all_tensors


class BuildRequest:
    """A model that is known to load, and the options to build it with."""

    def __init__(self, name: str, model: StrPath, options: BuildOptions) -> None:
        self.name, self.model, self.options = name, absolute(model), options
        proto, external = stored_tensors(self.model)
        self.files = [self.model, *sorted({extent_of(t, self.model.parent).file for t in external})]
        self.weight_bytes = sum(map(byte_size, all_tensors(proto)))


def group_duplicates(requests: Iterable[BuildRequest]) -> list[list[BuildRequest]]:
    """Groups requests by graph, weights and options. Only models of equal size are hashed."""
    groups = []
    for similar in _group_by(requests, lambda each: (each.weight_bytes, vars(each.options))):
        groups += _group_by(similar, _content) if similar[1:] else [similar]
    return groups


def _content(request: BuildRequest) -> object:
    model = request.model
    try:
        digest = digest_model(model, request.options, file_digest(model))
        return digest.graph, [file_digest(model.parent / name) for name in digest.data_files]
    except (OSError, InputError):  # its build will say what is wrong
        return request.name


def _group_by(
    requests: Iterable[BuildRequest], key: Callable[[BuildRequest], object]
) -> list[list[BuildRequest]]:
    groups = defaultdict(list)
    for request in requests:
        groups[json.dumps(key(request), sort_keys=True, default=str)].append(request)
    return list(groups.values())

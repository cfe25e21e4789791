"""The part of a build's description that takes onnx to work out. The cache remembers it too."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from trt_fuse.builder.cache.manifest import JSON
from trt_fuse.builder.request import Request

KIND = "outline"

_FILE_NAME = "outline.json"


@dataclass(frozen=True)
class ModelDigest:
    graph: str  # a digest of the model file, less the names of its data files
    data_files: list[str]  # those names, in the order that the graph first uses them
    profile: JSON

    @classmethod
    def read(cls, folder: Path) -> "ModelDigest":
        return cls(**json.loads((folder / _FILE_NAME).read_bytes()))

    def write(self, folder: Path) -> None:
        (folder / _FILE_NAME).write_text(json.dumps(dataclasses.asdict(self)))


def outline_of(request: Request, model_digest: str) -> ModelDigest:
    """Raises InputError for a model, shapes or inputs that the build would refuse."""
    from trt_fuse.builder.common.open_model import load_with_outputs
    from trt_fuse.builder.prepare import settle_inputs

    model = load_with_outputs(request.model, request.outputs)
    profile = settle_inputs(model, request.shapes, request.inputs)[0]
    del model  # or it would be in memory twice
    graph, data_files = _without_file_names(request.model)
    as_read_back = json.loads(json.dumps(dataclasses.asdict(profile)))  # lists, not tuples
    return ModelDigest(graph or model_digest, data_files, as_read_back)


def _without_file_names(model: Path) -> tuple[str | None, list[str]]:
    import onnx

    from trt_fuse.graph_passes.io.external_data import extent_of, is_external, refer_to
    from trt_fuse.graph_passes.io.proto_walk import all_tensors

    # From the file, because a loaded model forgets the files of its smallest tensors.
    proto = onnx.ModelProto.FromString(model.read_bytes())
    numbers: dict[str, int] = {}
    for tensor in filter(is_external, all_tensors(proto)):
        extent = extent_of(tensor, Path())
        refer_to(tensor, str(numbers.setdefault(str(extent.file), len(numbers))), extent.offset)
    if not numbers:
        return None, []
    return hashlib.sha256(proto.SerializeToString(deterministic=True)).hexdigest(), list(numbers)

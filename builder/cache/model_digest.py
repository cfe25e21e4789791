"""The part of an engine's cache key that needs onnx to work out. It is cached too."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from trt_fuse.builder.cache.manifest import JSON
from trt_fuse.builder.options import BuildOptions

KIND = "outline"

_FILE_NAME = "outline.json"


@dataclass(frozen=True)
class ModelDigest:
    graph: str  # a digest of the model file, without the names of its data files
    data_files: list[str]  # those names, in the order that the graph first uses them
    profiles: JSON

    @classmethod
    def read(cls, folder: Path) -> "ModelDigest":
        return cls(**json.loads((folder / _FILE_NAME).read_bytes()))

    def write(self, folder: Path) -> None:
        (folder / _FILE_NAME).write_text(json.dumps(dataclasses.asdict(self)))


def digest_model(path: Path, options: BuildOptions, file_digest: str) -> ModelDigest:
    """Loads and digests a model. Raises InputError for a model, shapes or inputs that are bad."""
    from trt_fuse.builder.common.lora_inputs import own_inputs
    from trt_fuse.builder.common.open_model import load_with_outputs
    from trt_fuse.builder.common.user_inputs import settle_inputs

    inputs = own_inputs(load_with_outputs(path, options.outputs).proto)
    profiles = settle_inputs(
        inputs, options.requested_profiles, options.inputs, bool(options.profiles)
    )[0]
    graph, data_files = _without_file_names(path)
    as_read_back = json.loads(json.dumps([*map(dataclasses.asdict, profiles)]))  # lists, not tuples
    return ModelDigest(graph or file_digest, data_files, as_read_back)


def _without_file_names(model: Path) -> tuple[str | None, list[str]]:
    from trt_fuse.graph_passes.io.external_data import extent_of, refer_to, stored_tensors

    proto, tensors = stored_tensors(model)
    numbers: dict[str, int] = {}
    for tensor in tensors:
        extent = extent_of(tensor, Path())
        refer_to(tensor, str(numbers.setdefault(str(extent.file), len(numbers))), extent.offset)
    if not numbers:
        return None, []
    return hashlib.sha256(proto.SerializeToString(deterministic=True)).hexdigest(), list(numbers)

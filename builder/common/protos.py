"""Helpers for ONNX models that the builder and its checks share."""

import onnx
from google.protobuf.message import EncodeError

from trt_fuse.errors import InputError
from trt_fuse.graph_passes import DOMAIN
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.io.proto_walk import model_nodes


def plugin_nodes(model: Model) -> list[onnx.NodeProto]:
    return [node for node in model_nodes(model.proto) if node.domain == DOMAIN]


def serialize(proto: onnx.ModelProto) -> bytes:
    try:
        return bytes(proto.SerializeToString())
    except (EncodeError, ValueError) as error:
        raise InputError(
            "The rewritten model passes protobuf's 2 GB limit. "
            "Export it with its weights as external data, which has no limit."
        ) from error

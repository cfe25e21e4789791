"""Describes an ONNX model, and finds the sites that could be fused."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from trt_fuse.builder.common.backends import select_backend
from trt_fuse.builder.common.protos import plugin_nodes
from trt_fuse.builder.rewrite.fusions import apply_fusions
from trt_fuse.builder.runtime.inspection.result import Inspection, Tensor
from trt_fuse.errors import InputError
from trt_fuse.graph_passes import FUSIONS
from trt_fuse.graph_passes.io.external_data import byte_size, extent_of, is_external
from trt_fuse.graph_passes.io.model_io import Model, load_model
from trt_fuse.graph_passes.io.proto_walk import all_tensors
from trt_fuse.graph_passes.repairs.driver import repair_for_tensorrt
from trt_fuse.graph_passes.view import fusion_of

_PRECISIONS = {
    "float64": "fp64",
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8",
}


def inspect_model(path: Path) -> Inspection:
    model = load_model(path)
    proto, graph = model.proto, model.proto.graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [_tensor(value) for value in graph.input if value.name not in weights]
    files = {extent_of(t, model.folder).file for t in all_tensors(proto) if is_external(t)}
    found = Inspection(
        kind="model",
        path=str(path),
        bytes=sum(file.stat().st_size for file in (path, *files)),
        external_data=sorted(map(str, files)),
        opset=next((o.version for o in proto.opset_import if o.domain in ("", "ai.onnx")), None),
        inputs=inputs,
        outputs=[_tensor(value) for value in graph.output],
        precision=_main_precision(model, inputs),
    )
    try:
        _, report = apply_fusions(repair_for_tensorrt(model).model, FUSIONS, ())
        present = Counter(map(fusion_of, plugin_nodes(model)))
        possible = Counter(site.fusion for site in report.fused) - present
        found = replace(found, fusions=dict(present), possible_fusions=dict(possible))
        backend = select_backend("auto")
    except InputError as error:  # what is known so far is still worth showing
        return replace(found, runs_here=False, runs_here_reason=str(error))
    if obstacle := backend.why_no_run():
        reason = f"{backend.title} can build engines here, but can't run them: {obstacle}"
        return replace(found, runs_here=False, runs_here_reason=reason)
    reason = (
        f"{backend.title} can build and run engines here. Only a build shows if it takes this one"
    )
    return replace(found, runs_here_reason=reason)


def _tensor(value: onnx.ValueInfoProto) -> Tensor:
    if not value.type.HasField("tensor_type"):
        kind = value.type.WhichOneof("value") or "unknown"
        return Tensor(value.name, kind.removesuffix("_type"), None)
    tensor = value.type.tensor_type
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    return Tensor(
        value.name, _dtype_name(tensor.elem_type), shape if tensor.HasField("shape") else None
    )


def _dtype_name(code: int) -> str:
    if code == onnx.TensorProto.STRING:
        return "string"
    known = code in onnx.helper.get_all_tensor_dtypes()
    return str(onnx.helper.tensor_dtype_to_np_dtype(code).name) if known else "unknown"


def _main_precision(model: Model, inputs: Sequence[Tensor]) -> str | None:
    """The float type that holds the most bytes of weights or, with no weights, the inputs' type."""
    sizes = Counter(tensor.dtype for tensor in inputs)
    for tensor in all_tensors(model.proto):
        if (dtype := _dtype_name(tensor.data_type)) in _PRECISIONS and tensor.dims:
            sizes[dtype] += byte_size(tensor)
    return next((_PRECISIONS[name] for name, _ in sizes.most_common() if name in _PRECISIONS), None)

"""Makes both of PyTorch's ONNX exporters write an operator as its plugin node."""

import dataclasses
import importlib.util
import inspect
from typing import Any

import torch
from onnx import TensorProto
from torch.onnx import symbolic_helper, utils

from trt_fuse.plugins.library import PLUGIN_NAMESPACE, PLUGIN_VERSION
from trt_fuse.torch.call import Call, TensorType

_OLDEST_OPSET = 11
_IDENTITY = {"plugin_namespace": PLUGIN_NAMESPACE, "plugin_version": PLUGIN_VERSION}
# TorchScript's letters for the types of arguments and attributes. Any other is a tensor, "v".
_LETTERS: dict[Any, Any] = {bool: "b", int: "i", float: "f", str: "s", list[int]: "is"}


def register(qualified_name: str, declared: type[Call]) -> None:
    letters = [_LETTERS.get(field.type, "v") for field in dataclasses.fields(declared)]

    def symbolic(graph: Any, *arguments: Any) -> Any:
        return _torchscript_node(graph, declared(*arguments))

    # parse_args pairs the letters with the names in the signature.
    names = ["_graph", *(field.name for field in dataclasses.fields(declared))]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    vars(symbolic)["__signature__"] = inspect.Signature(parameters)
    parsing = symbolic_helper.parse_args(*letters)
    utils.register_custom_op_symbolic(qualified_name, parsing(symbolic), _OLDEST_OPSET)

    if importlib.util.find_spec("onnxscript"):  # without it, there is no dynamo exporter
        from onnxscript.function_libs.torch_lib.registration import torch_op

        def translation(*args: Any, **kwargs: Any) -> Any:
            return _dynamo_node(declared(*args, **kwargs))

        torch_op(qualified_name, trace_only=True)(translation)


def _dynamo_node(call: Call) -> Any:
    from onnxscript import evaluator, ir, opset18

    node = ir.node(
        call.plugin,
        call.plugin_inputs(lambda x: opset18.Cast(x, to=ir.DataType.INT32)),
        {**call.attributes(), **_IDENTITY},
        domain=PLUGIN_NAMESPACE,
        version=int(PLUGIN_VERSION),
        num_outputs=call.output_count,
    )
    evaluator.default().nodes.append(node)
    outputs = list(node.outputs)
    if call.has_scalar_loss():
        outputs[0].dtype, outputs[0].shape = ir.DataType.FLOAT, ir.Shape([1])
        outputs[0] = opset18.Squeeze(outputs[0])
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _torchscript_node(graph: Any, call: Call) -> Any:
    absent = {name: None for name, value in call.tensors().items() if value.node().mustBeNone()}
    call = dataclasses.replace(call, **absent)
    inputs = list(call.tensors().values())
    operands = call.plugin_inputs(lambda x: graph.op("Cast", x, to_i=TensorProto.INT32))
    attributes = {
        f"{name}_{_LETTERS[type(value)]}": value
        for name, value in {**call.attributes(), **_IDENTITY}.items()
    }
    op = f"{PLUGIN_NAMESPACE}::{call.plugin}"
    made = graph.op(op, *operands, outputs=call.output_count, **attributes)
    outputs = list(made) if call.output_count > 1 else [made]
    # The exporter can't infer these, and the ops that follow may need them.
    if all(x.type().dtype() and x.type().varyingSizes() is not None for x in inputs):
        for output, (sizes, dtype) in zip(outputs, _result_types(call), strict=True):
            output.setType(inputs[0].type().with_dtype(dtype).with_sizes(sizes))
    if call.has_scalar_loss():
        outputs[0].setType(inputs[0].type().with_dtype(torch.float32).with_sizes([1]))
        outputs[0] = graph.op("Squeeze", outputs[0])
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _result_types(call: Call) -> list[tuple[list[int | None], torch.dtype]]:
    """Infers the results' types. A size is static if tiny and huge dynamic axes both give it."""

    def type_of(value: Any, dynamic: int) -> TensorType:
        sizes = value.type().varyingSizes()
        return TensorType([dynamic if n is None else n for n in sizes], value.type().dtype())

    def results(dynamic: int) -> list[TensorType]:
        types = {name: type_of(value, dynamic) for name, value in call.tensors().items()}
        return dataclasses.replace(call, **types).results()

    return [
        ([n if n == m else None for n, m in zip(tiny.shape, huge.shape, strict=True)], tiny.dtype)
        for tiny, huge in zip(results(1), results(2**30), strict=True)
    ]

"""Cases whose kernels are compiled for them, by the same steps as in a build."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

from trt_fuse import graph_passes
from trt_fuse.bench.case import Case, Plugin
from trt_fuse.builder.checks.compare import ROUNDING, Comparison, Tolerance
from trt_fuse.builder.checks.reference import EvaluationError, Evaluator
from trt_fuse.builder.common.signature import is_float
from trt_fuse.builder.kernels.embed_code import embed_code
from trt_fuse.builder.kernels.examples import Example
from trt_fuse.builder.kernels.kernel import Kernel
from trt_fuse.errors import InputError, TrtFuseError
from trt_fuse.graph_passes.fusions import compiled_node
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.user_ops.formula import call_of, defaults_of, instance
from trt_fuse.plugins.host import TensorSpec
from trt_fuse.plugins.jit.program import PLUGIN_FIELDS
from trt_fuse.plugins.spec import Array

_IR_VERSION = 10


@dataclass(frozen=True, kw_only=True)
class CompiledCase(Case):
    """`attributes` are those of `function`, which is a pointwise group unless there is a kernel."""

    function: onnx.FunctionProto = field(repr=False)
    kernel: Kernel | None = None
    specs: Sequence[TensorSpec] = ()  # of a kernel's example

    @property
    def is_ours(self) -> bool:
        return self.kernel is None

    def plugin(self, inputs: Sequence[TensorSpec]) -> Plugin:
        kernels = [self.kernel] if self.kernel else []
        fusions = [kernel.fusion for kernel in kernels]
        nodes = [call_of(self.function, self.attributes)] if kernels else self._body
        model = self._model(nodes, inputs)
        fused, report = graph_passes.fuse(model, [self.fusion], fusions)
        if [node.op_type for node in fused.proto.graph.node] != [compiled_node.OP]:
            reason = report.skipped[0].reason if report.skipped else "it is not one plugin node"
            place = f"{self.kernel.place}: " if self.kernel else ""
            raise InputError(f"{place}Cannot time {self.label}: {reason}. Correct the example.")
        embed_code(fused, kernels)
        (node,) = fused.proto.graph.node
        fields = {a.name: a.s.decode() for a in node.attribute if a.name in PLUGIN_FIELDS}
        return Plugin(fields, [list(self.function.input).index(name) for name in node.input])

    def expected(self, inputs: Sequence[Array]) -> list[Array]:
        model = self._model(self._body, [TensorSpec(array.shape, array.dtype) for array in inputs])
        try:
            results = Evaluator(model)(dict(zip(self.function.input, inputs, strict=True)))
        except EvaluationError as error:
            raise TrtFuseError(f"The definition of {self.label} doesn't run: {error}.") from error
        return [results[name] for name in self.function.output]

    def disagreement(self, actual: Array, expected: Array) -> str | None:
        """Compares with the site check's tolerance, since the definition is evaluated in FP32."""
        if _is_plainly_right(actual, expected):
            return None
        comparison = Comparison("sites", ROUNDING, Tolerance())
        comparison.add("its output", actual, expected, actual.dtype.name)
        verdict = comparison.verdict("")
        if verdict.status == "not run":
            return "its definition gives no finite value to compare it with"
        return verdict.detail if verdict.status == "failed" else None

    @property
    def _body(self) -> list[onnx.NodeProto]:
        return list(instance(self.function, self.attributes).node)

    def _model(self, nodes: list[onnx.NodeProto], inputs: Sequence[TensorSpec]) -> Model:
        helper = onnx.helper
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(s.dtype), s.shape)
            for name, s in zip(self.function.input, inputs, strict=True)
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.function.output]
        graph = helper.make_graph(nodes, "case", declared, outputs)
        opsets = self.function.opset_import
        return Model(helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION), Path())


def cases_of(kernel: Kernel) -> list[CompiledCase]:
    return [
        CompiledCase(
            kernel.name,
            compiled_node.OP,
            example.parameters,
            example.inputs[0].shape,
            example.inputs[0].dtype,
            functools.partial(_inputs_of, example),
            batched=0,
            mode=" ".join(
                f"{name}={value:g}"
                for name, value in example.parameters.items()
                if value != defaults_of(kernel.definition)[name]
            ),
            function=kernel.definition,
            kernel=kernel,
            specs=[TensorSpec(sample.shape, sample.dtype) for sample in example.inputs],
        )
        for example in kernel.examples
    ]


def _is_plainly_right(actual: Array, expected: Array) -> bool:
    """A quick test that skips the site check's statistics, whose percentiles take seconds."""
    if actual.shape != expected.shape or not is_float(expected.dtype):
        return False
    if not expected.size or not np.isfinite(expected).all():
        return False
    relative = ROUNDING.get(actual.dtype.name, ROUNDING["float32"])
    _, allowed = Tolerance().bounds(expected, relative)
    return bool(np.abs(actual.astype(expected.dtype) - expected).max() <= allowed)


def _inputs_of(example: Example, _: object, random: np.random.Generator) -> list[Array]:
    return [sample.values(random) for sample in example.inputs]

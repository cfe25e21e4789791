"""Evaluates a model on the CPU with ONNX Runtime, in at least FP32."""

import re
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime

from trt_fuse.builder.checks import loop_limit
from trt_fuse.builder.checks.onnx_runtime_gaps import fill_gaps
from trt_fuse.builder.checks.widen import round_again, widen
from trt_fuse.builder.common.protos import serialize
from trt_fuse.builder.common.signature import Tensors
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.io.proto_walk import model_nodes

# ONNX Runtime refuses a number newer than itself, though later ones add only types and hints.
_NEWEST_IR_VERSION = 10
_RANDOM_OPS = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}


class EvaluationError(Exception):
    """ONNX Runtime can't load the model, or can't run it on some inputs."""


class EndlessLoop(EvaluationError):
    """A Loop was stopped at its limit."""


class Evaluator:
    """Gives a model's outputs, and the tensors of its main graph that `probes` names.

    The tensors in `rounded` are rounded to their ONNX types. `in_order` runs the nodes as they
    are listed, which frees a tensor early if its readers follow it closely. With
    `limit_loops`, a Loop that shows no sign of ending raises EndlessLoop.
    """

    def __init__(
        self,
        model: Model,
        probes: Iterable[str] = (),
        *,
        rounded: Mapping[str, int] | None = None,
        in_order: bool = False,
        limit_loops: bool = False,
    ) -> None:
        widened, self.precision = widen(model)
        if rounded:
            round_again(widened.proto, rounded)
        widened = fill_gaps(widened)
        self._limits_loops = limit_loops and loop_limit.limit_loops(widened.proto)
        widened.proto.ir_version = min(widened.proto.ir_version, _NEWEST_IR_VERSION)
        graph = widened.proto.graph
        self.outputs = [value.name for value in graph.output]
        self._names = list(dict.fromkeys([*self.outputs, *probes]))
        declared = set(self.outputs)
        graph.output.extend(onnx.ValueInfoProto(name=n) for n in self._names if n not in declared)
        _drop_repeated_names(widened.proto)
        self.is_random = _seed_random_ops(widened.proto)

        options = onnxruntime.SessionOptions()
        # Its own fusions would stand between the two models that are being compared.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if in_order:
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = False  # an arena would live as long as any result does
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", bytes(model.folder)
        )
        content = serialize(widened.proto)
        try:
            self._session = onnxruntime.InferenceSession(
                content, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # its errors share no base class
            raise EvaluationError(_plain_words(error)) from error

    def __call__(self, feed: Tensors) -> Tensors:
        if not self._limits_loops:
            return self._run(feed)
        limit = loop_limit.FIRST_LIMIT
        while True:
            start = time.monotonic()
            try:
                return self._run(feed | {loop_limit.LIMIT: np.array(limit, np.int64)})
            except EvaluationError as error:
                if loop_limit.LIMIT not in str(error.__cause__):
                    raise
            higher = loop_limit.next_limit(limit, time.monotonic() - start)
            if higher is None:
                raise EndlessLoop(f"a Loop hasn't ended after {limit:,} iterations")
            limit = higher

    def _run(self, feed: Tensors) -> Tensors:
        wide = {
            name: array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array
            for name, array in feed.items()
        }
        options = onnxruntime.RunOptions()
        # On a thread, because Ctrl-C waits for native code, and a large model runs for minutes.
        with ThreadPoolExecutor(1) as pool:
            try:
                results = pool.submit(self._session.run, self._names, wide, options).result()
            except Exception as error:
                raise EvaluationError(_plain_words(error)) from error
            finally:
                options.terminate = True
        for name, result in zip(self._names, results, strict=True):
            if not isinstance(result, np.ndarray) or result.dtype == object:
                raise EvaluationError(f"{name!r} is not a tensor of numbers")
        return dict(zip(self._names, results, strict=True))


def _drop_repeated_names(proto: onnx.ModelProto) -> None:
    """ONNX Runtime refuses two nodes of one name, which onnx.checker and TensorRT accept."""
    seen = set()
    for node in model_nodes(proto):
        if node.name in seen:
            node.ClearField("name")
        seen.add(node.name)


def _seed_random_ops(proto: onnx.ModelProto) -> bool:
    """Makes two models draw the same numbers. Returns whether this one draws any."""
    nodes = [node for node in model_nodes(proto) if node.op_type in _RANDOM_OPS]
    for node in nodes:
        if all(attribute.name != "seed" for attribute in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("seed", 1.0))
    return bool(nodes)


def _plain_words(error: Exception) -> str:
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    # Drops "/path/file.cc:12 Class::Function(arguments)".
    text = re.sub(
        r"/\S+\.(?:cc|h):\d+ (?:[^()]*\([^()]*\)(?: const)?(?: \[with [^]]*\])? )?", "", text
    )
    text = re.sub(
        r"Non-zero status code returned while running (\w+) node\. Name:'(.*?)' Status Message:",
        lambda found: f"in {found[1]} node{f' {found[2]!r}' * bool(found[2])}:",
        text,
    )
    return text[:400].rstrip(". ")

"""Evaluates a model on the CPU with ONNX Runtime, in at least FP32."""

import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnxruntime import OrtValue

from trt_fuse.builder.checks import loop_limit, stretches
from trt_fuse.builder.checks.onnx_runtime_gaps import fill_gaps
from trt_fuse.builder.checks.spill import SpilledTensors
from trt_fuse.builder.checks.widen import round_again, widen
from trt_fuse.builder.common.protos import serialize
from trt_fuse.builder.common.signature import Tensors
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.io.proto_walk import model_nodes
from trt_fuse.graph_passes.ir.inline import inline

Results = Mapping[str, NDArray[Any]]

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


class LoadError(EvaluationError):
    """ONNX Runtime can't load the model. In a large one, that shows only as it runs."""


class EndlessLoop(EvaluationError):
    """A Loop was stopped at its limit."""


class Evaluator:
    """Gives a model's outputs, and the tensors of its main graph that `probes` names.

    The tensors in `rounded` are rounded to their ONNX types. `in_order` runs the nodes as they
    are listed, which frees a tensor early if its readers follow it closely. With
    `limit_loops`, a Loop that shows no sign of ending raises EndlessLoop.

    A large model runs a stretch at a time, so that few of its weights are ever loaded and widened.
    Its results wait on disk: look each one up when it is needed, and let it go.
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
        if large := stretches.is_large(model.proto):  # a call can't be cut
            inline(widened.proto, holding=lambda _: True)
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

        self._proto, self._folder = widened.proto, model.folder
        self._whole = None if large else _load(self._proto, self._folder, in_order)

    def __call__(self, feed: Tensors, only: Collection[str] | None = None) -> Results:
        """With `only`, it gives just those tensors, and runs just the nodes that they need."""
        if not self._limits_loops:
            return self._run(feed, only)
        limit = loop_limit.FIRST_LIMIT
        while True:
            start = time.monotonic()
            try:
                return self._run(feed | {loop_limit.LIMIT: np.array(limit, np.int64)}, only)
            except EvaluationError as error:
                if loop_limit.LIMIT not in str(error.__cause__):
                    raise
            higher = loop_limit.next_limit(limit, time.monotonic() - start)
            if higher is None:
                raise EndlessLoop(f"a Loop hasn't ended after {limit:,} iterations")
            limit = higher

    def _run(self, feed: Tensors, only: Collection[str] | None) -> Results:
        wide = {
            name: array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array
            for name, array in feed.items()
        }
        if self._whole is None or only is not None:
            return self._run_in_stretches(wide, self._names if only is None else only)
        results = _interruptibly(self._whole.run, self._names, wide)
        return {n: _numbers(n, result) for n, result in zip(self._names, results, strict=True)}

    def _run_in_stretches(self, feed: Tensors, names: Collection[str]) -> Results:
        results, wanted = SpilledTensors(), set(names)
        feed = {name: np.asarray(array, order="C") for name, array in feed.items()}
        cutter = stretches.Cutter(self._proto)
        # As ONNX Runtime's own values, since NumPy has no sequences, FP8 or INT4.
        live = {name: OrtValue.ortvalue_from_numpy(array) for name, array in feed.items()}
        for stretch in cutter.cut(names) if names else ():
            if missing := [name for name in stretch.inputs if name not in live]:
                raise EvaluationError(f"nothing gives {missing[0]!r}")
            types = {name: _type_of(live[name]) for name in stretch.inputs}
            session = _load(cutter.model_of(stretch, types), self._folder, True, runs_once=True)
            run, inputs = session.run_with_ort_values, {n: live[n] for n in stretch.inputs}
            live.update(
                zip(stretch.outputs, _interruptibly(run, stretch.outputs, inputs), strict=True)
            )
            del session, run, inputs
            for name in wanted.intersection(stretch.outputs):
                results.add(name, _numbers(name, _array_of(live[name])))
            for name in stretch.last_reads:
                del live[name]
        return results


def _load(
    proto: onnx.ModelProto, folder: Path, in_order: bool, runs_once: bool = False
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # Its own fusions would stand between the two models that are being compared.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if in_order:
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    if runs_once:  # a packed copy of the weights wouldn't pay, and a reused buffer lives longer
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.enable_mem_reuse = False
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False  # an arena would live as long as any result does
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", bytes(folder)
    )
    content = serialize(proto)
    try:
        return onnxruntime.InferenceSession(
            content, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # its errors share no base class
        raise LoadError(_plain_words(error)) from error


def _interruptibly(run: Callable[..., Any], names: list[str], feed: Mapping[str, Any]) -> Any:
    """Runs on a thread, because Ctrl-C waits for native code, which may take minutes."""
    options = onnxruntime.RunOptions()
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(run, names, feed, options).result()
        except Exception as error:
            raise EvaluationError(_plain_words(error)) from error
        finally:
            options.terminate = True


def _type_of(value: OrtValue) -> onnx.TypeProto:
    return stretches.parse_type(
        value.data_type(), len(value.shape()) if value.is_tensor() else None
    )


def _array_of(value: OrtValue) -> object:
    try:
        return value.numpy()
    except Exception:  # a sequence, or a type that NumPy lacks
        return None


def _numbers(name: str, result: object) -> NDArray[Any]:
    if not isinstance(result, np.ndarray) or result.dtype == object:
        raise EvaluationError(f"{name!r} is not a tensor of numbers")
    return result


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

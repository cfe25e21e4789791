"""ONNX's own backend node tests, for every operator that we fuse or repair.

A rewritten model must give the expected outputs, and we must build all that TensorRT-RTX does.
"""

import dataclasses
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from support.prepared import prepare
from support.stock_build import LastingChild
from trt_fuse.builder import steps
from trt_fuse.builder.checks.checker import Checker
from trt_fuse.builder.checks.compare import Tolerance
from trt_fuse.builder.common.backends import RTX
from trt_fuse.builder.common.check_result import require_no_failure
from trt_fuse.builder.common.child import no_progress
from trt_fuse.builder.obstacles import build
from trt_fuse.errors import TrtFuseError
from trt_fuse.graph_passes import FUSIONS, expand, fuse
from trt_fuse.graph_passes.fusing import CHOICES
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir.loss_nodes import LOSS_OPS
from trt_fuse.graph_passes.pointwise import ops as pointwise
from trt_fuse.graph_passes.repairs.driver import all_rules
from trt_fuse.graph_passes.repairs.rule import Rule

pytestmark = [pytest.mark.slow, pytest.mark.rtx]

# The cases that spell these out as their function bodies run too, since the fusions match those.
NORMS_AND_LOSSES = {
    *("GroupNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization"),
    *("Softmax", "LogSoftmax", *LOSS_OPS),
}
FUSED = {*NORMS_AND_LOSSES, "Gemm", "MatMul", "Transpose", *pointwise.OPS}
REPAIRED = {op for rule in all_rules() if isinstance(rule, Rule) for op in rule.ops or ()}
# Rules that look at every node name no operator.
REPAIRED |= {"CumSum", "Pad", "ReduceMean", "ReduceSum", "Slice", "Split", "TopK", "Unsqueeze"}
ALWAYS_BUILT = {"Attention", "GroupNormalization", "LayerNormalization", "SwiGLU"}


@dataclasses.dataclass
class Case:
    name: str
    proto: onnx.ModelProto
    feed: dict
    expected: list
    rtol: float


@pytest.fixture(scope="module")
def cases_by_op():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):  # some overflow on purpose
        published = {case.name: case for case in collect_testcases()}
    found = defaultdict(list)
    for name, case in published.items():
        base = published.get(name.partition("_expanded")[0], case)
        if base is case or base.model.graph.node[0].op_type in NORMS_AND_LOSSES:
            variants = list(variants_of(case))
            for op in {node.op_type for node in base.model.graph.node}:
                found[op] += variants
    return found


@pytest.fixture(scope="module")
def child():
    with LastingChild() as lasting, pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "run_in_child", lasting)
        yield lasting


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def variants_of(case):
    """As published, and with every input but the first as a constant, as exporters write them."""
    inputs, outputs = (list(map(plain, values)) for values in case.data_sets[0])
    feed = dict(zip((value.name for value in case.model.graph.input), inputs, strict=True))
    yield Case(case.name, case.model, feed, outputs, case.rtol)
    if inputs[1:] and all(isinstance(value, np.ndarray) for value in inputs[1:]):
        proto = onnx.ModelProto()
        proto.CopyFrom(case.model)
        first, *others = feed
        del proto.graph.input[1:]
        proto.graph.initializer.extend(onnx.numpy_helper.from_array(feed[n], n) for n in others)
        proto.ir_version = max(proto.ir_version, 4)
        yield Case(f"{case.name} with constants", proto, {first: feed[first]}, outputs, case.rtol)


def assert_same(actual, expected, rtol):
    if isinstance(expected, list):
        for got, wanted in zip(actual, expected, strict=True):
            assert_same(got, plain(wanted), rtol)
    elif "float" in expected.dtype.name:
        assert actual.dtype == expected.dtype
        rounding = {"float16": 4e-3, "bfloat16": 3e-2}.get(expected.dtype.name, 1e-5)
        got, wanted = (np.asarray(array, np.float64) for array in (actual, expected))
        np.testing.assert_allclose(got, wanted, max(rtol, rounding), rounding, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def check_case(case, child, plan, must_build):
    def require_right_values(model):
        if model.proto != case.proto:
            with np.errstate(all="ignore"):
                actual = ReferenceEvaluator(model.proto).run(None, case.feed)
            assert_same(actual, case.expected, case.rtol)

    try:
        prepared = prepare(Model(case.proto, Path()), FUSIONS)
        prepared = dataclasses.replace(prepared, feeds=[case.feed])
        require_right_values(prepared.expanded)
        opted_in = expand(fuse(prepared.converted.model, CHOICES)[0])
        if opted_in.proto != prepared.expanded.proto:
            require_right_values(opted_in)
        checker = Checker(prepared, Tolerance(), no_progress)
        require_no_failure([checker.graph(prepared)])
        # Of a model that we leave as it is, TensorRT can only say the same twice.
        is_rewritten = prepared.expanded.proto != case.proto
        if must_build or (is_rewritten and child.builds_as_it_is(case.proto, case.feed)):
            steps.build_plan(RTX, prepared, b"", plan, no_progress)
    except TrtFuseError as error:
        is_our_fault = must_build or "can't be rewritten" in str(error)
        if is_our_fault or child.builds_as_it_is(case.proto, case.feed):
            raise


@pytest.mark.parametrize("op", sorted(op for op in FUSED | REPAIRED if onnx.defs.has(op)))
def test_no_value_is_wrong_and_no_build_is_lost(op, cases_by_op, child, tmp_path):
    if not cases_by_op[op]:
        pytest.skip(f"ONNX has no node test of {op}")
    faults = []
    for case in cases_by_op[op]:
        is_as_published = len(case.proto.graph.node) == 1
        try:
            check_case(case, child, tmp_path / "plan", op in ALWAYS_BUILT and is_as_published)
        except Exception as error:
            faults.append(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())}")
    assert not faults, "\n".join(fault[:400] for fault in faults)

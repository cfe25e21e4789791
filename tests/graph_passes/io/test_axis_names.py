import onnx
import pytest

import trt_fuse
from support.builder_models import parse, saved
from trt_fuse.builder.common.profile import resolve_profile
from trt_fuse.builder.common.signature import model_inputs
from trt_fuse.graph_passes.io.model_io import load_model

PLACEHOLDERS = ["-1", " -1", "-2", "?", "??", "*", "_", "", "None", "null", "<unknown>", "dynamic"]


def with_every_axis(axis):
    model = parse("(float[a, b] x, float[c] z) => (float[a, b] y, float[c] w) {y=Relu(x) w=Neg(z)}")
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            setattr(dim, "dim_value" if isinstance(axis, int) else "dim_param", axis)
    return model


@pytest.mark.parametrize("axis", [*PLACEHOLDERS, -1, -7])
def test_axes_with_a_placeholder_may_differ_in_size(tmp_path, axis):
    model = with_every_axis(axis)
    loaded = load_model(saved(model, tmp_path)).proto
    for graph in (model.graph, loaded.graph):
        profile = resolve_profile(model_inputs(graph), None, "x:2x3,z:4", None)
        assert profile.opt == {"x": (2, 3), "z": (4,)}
    for value in (*loaded.graph.input, *loaded.graph.output):
        assert not any(dim.ListFields() for dim in value.type.tensor_type.shape.dim)


@pytest.mark.parametrize("name", ["N", "unk__12", "n-1", "DynamicDimension.0", "批", "many"])
def test_a_real_name_is_kept(tmp_path, name):
    model = with_every_axis(name)
    assert load_model(saved(model, tmp_path)).proto == model


def test_placeholders_are_cleared_in_subgraphs_and_sequences(tmp_path):
    model = parse("""(bool c, float[None] x) => (seq(float[None]) y) <float[None] r> {
        r = If(c) <then_branch = a () => (float[None] p) { p = Relu(x) },
                   else_branch = b () => (float[None] q) { q = Neg(x) }>
        y = SequenceConstruct(r)
    }""")
    assert "None" not in onnx.printer.to_text(load_model(saved(model, tmp_path)).proto)


@pytest.mark.rtx
def test_tensorrt_builds_for_different_sizes(tmp_path):
    model = saved(with_every_axis("-1"), tmp_path)
    result = trt_fuse.build(model, opt_shapes="x:2x3,z:4", max_shapes="x:5x6,z:7", backend="rtx")
    assert result.checks[0].status == "passed"

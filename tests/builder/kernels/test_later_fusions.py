"""A user's kernel keeps its name and its sites when a release adds a fusion like it."""

from dataclasses import replace

import onnx
import pytest

import trt_fuse
from support.graphs import assert_same_results, feed_for, model_of, vector
from support.prepared import prepare
from support.user_kernels import EXAMPLE, LLAMA_NORM, kernel_of, norm_model
from trt_fuse.builder.kernels.kernel import RESERVED
from trt_fuse.builder.kernels.loading import load_kernels
from trt_fuse.builder.rewrite.fusions import apply_fusions, select_fusions
from trt_fuse.builder.selection.space import search_space
from trt_fuse.graph_passes.fusing import CHOICES
from trt_fuse.graph_passes.io.model_io import load_model
from trt_fuse.plugins.ops import SPECS

LATER = [name for name in CHOICES if name not in RESERVED]
# A site of the example's kernel, and also of add_rmsnorm.
RESIDUAL_NORM = "r = Relu(x) sum = Add(x, r)" + LLAMA_NORM.replace("(x)", "(sum)")


def renamed_example(folder, name):
    (folder / f"{name}.cu").write_text(
        (EXAMPLE / "rms_norm.cu").read_text().replace("rms_norm", name)
    )
    file = folder / "kernels.py"
    file.write_text((EXAMPLE / "kernels.py").read_text().replace("rms_norm", name))
    return file


def fused_by(report):
    return [site.fusion for site in report.fused]


@pytest.mark.parametrize("name", ["rms_norm", *LATER, *(SPECS[name].plugin for name in LATER)])
def test_the_kernel_keeps_its_site_under_any_name(name, tmp_path):
    kernels, model = load_kernels([renamed_example(tmp_path, name)]), norm_model(RESIDUAL_NORM)
    assert select_fusions(["all"], kernels).count(name) == 1
    for asked in ("all", name):
        fused, report = apply_fusions(model, select_fusions([asked], kernels), kernels)
        assert fused_by(report) == [name]
        assert fused.proto.graph.node[-1].op_type == "CompiledKernel"


def test_without_the_kernel_that_site_is_add_rmsnorms():
    _, report = apply_fusions(norm_model(RESIDUAL_NORM), select_fusions(["all"]), ())
    assert fused_by(report) == ["add_rmsnorm"]


def test_a_built_in_site_that_ends_inside_the_kernels_is_left_out():
    text = "(a, g) => (y) { n = LayerNormalization(a, g, g) y = Relu(n) }"
    kernel = kernel_of(text, requires=lambda a, g: {})
    body = "sum = Add(x, x) n = LayerNormalization(sum, w, w) y = Relu(n)"
    model = model_of(f"(float[4,8] x) => (float[4,8] y) {{ {body} }}", 18, w=vector(8))
    _, report = apply_fusions(model, select_fusions(["all"], [kernel]), [kernel])
    assert fused_by(report) == ["mine"]
    assert [(site.fusion, site.code) for site in report.skipped] == [("add_layernorm", "overlap")]


def test_selection_does_not_take_the_kernel_to_supersede_what_its_namesake_does(tmp_path):
    (kernel,) = load_kernels([renamed_example(tmp_path, "linear_glu")])
    prepared = replace(prepare(norm_model(x="float[2,8]"), ()), kernels=[kernel])
    space = search_space(prepared.with_fusions(select_fusions(["all"], [kernel])))
    assert (space.start, space.superseded) == (("linear_glu",), {})


@pytest.mark.rtx
def test_fuse_expand_build_and_check_take_a_kernel_named_like_a_fusion(tmp_path):
    kernels, model = (
        [renamed_example(tmp_path, "add_rmsnorm")],
        norm_model(RESIDUAL_NORM, "float[2,8]"),
    )
    source, fused, plain = (tmp_path / f"{name}.onnx" for name in ("model", "fused", "plain"))
    onnx.save(model.proto, source)
    assert fused_by(trt_fuse.fuse(source, fused, kernels=kernels).report) == ["add_rmsnorm"]
    assert onnx.load(fused).graph.node[-1].op_type == "CompiledKernel"
    trt_fuse.expand(fused, plain)
    assert_same_results(model, load_model(plain), feed_for(model))

    built = trt_fuse.build(fused, backend="rtx", kernels=kernels)
    checked = trt_fuse.check(source, built.engine, kernels=kernels)
    for result in (built, checked):
        assert (fused_by(result.report), result.checks[0].status) == (["add_rmsnorm"], "passed")

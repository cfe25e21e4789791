"""Real PyTorch exports, written by tests/data/export_models.py."""

from collections import Counter
from pathlib import Path

import pytest

from support.graphs import fuse_checked
from trt_fuse.graph_passes import repair
from trt_fuse.graph_passes.io.model_io import load_model

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize(
    ("name", "sites", "repairs"),
    [
        ("norms_script_13", 4, 0),
        ("norms_script_14_dynamic_fp16", 4, 0),
        ("norms_script_17_functions", 4, 0),
        ("norms_dynamo_23_dynamic", 4, 0),
        ("losses_script_17_dynamic", 4, 1),
        ("losses_dynamo_18_fp16", 4, 1),
        ("losses_dynamo_21_dynamic_decomposed", 4, 0),
        ("smoothed_dynamo_18_dynamic_decomposed", 1, 0),
    ],
)
def test_every_site_is_fused_and_leaves_nothing_behind(name, sites, repairs):
    model, warnings = repair(load_model(DATA / f"{name}.onnx"))
    outcome = fuse_checked(model, {"h": 4, "w": 6})
    assert (len(outcome.plugins), outcome.codes, len(warnings)) == (sites, [], repairs)
    assert not {"LayerNormalization", "Sqrt", "LogSoftmax", "GatherElements"} & set(outcome.ops)


@pytest.mark.parametrize(
    "variant",
    ["script_13_dynamic", "script_20_fp16", "dynamo_18_dynamic_fp16", "dynamo_23_dynamic"],
)
def test_diffusion_blocks(variant):
    outcome = fuse_checked(load_model(DATA / f"blocks_{variant}.onnx"), {"h": 4, "w": 6})
    inputs = Counter((node.op_type, len(node.input)) for node in outcome.plugins)
    assert inputs == {
        ("GroupNorm", 4): 1,
        ("GroupNorm", 3): 1,
        ("AddLayerNorm", 5): 1,
        ("GeGLU", 1): 2,
    }
    fused_away = {"InstanceNormalization", "Sqrt", "Sigmoid", "Erf", "Tanh", "Gelu", "Expand"}
    assert not fused_away & set(outcome.ops)

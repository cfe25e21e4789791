"""A user's kernel keeps its sites when its pattern holds a node that a repair would rewrite."""

import numpy as np
import pytest

from support.graphs import model_of, ops_of
from support.user_kernels import function_text, fuse_with, kernel_of
from trt_fuse.graph_passes.repairs.driver import repair_for_tensorrt

DEFINITION = """(a) => (y) { g = Constant <value = float[4] {2, 2, 2, 2}> ()
    n = GroupNormalization <num_groups = 1> (a, g, g) y = Tanh(n) }"""
KERNEL = kernel_of(DEFINITION, 21)
SITES = {
    "subgraph": ("n = GroupNormalization <num_groups = 1> (x, w, w) t = Tanh(n)", ""),
    "call": ("t = local.Op(x)", function_text(DEFINITION, 21)),
    "in a function": ("t = local.Own(x)", function_text(DEFINITION, 21).replace("Op", "Own")),
}


@pytest.mark.parametrize("site", SITES)
def test_only_the_nodes_outside_its_sites_are_repaired(site):
    body, functions = SITES[site]
    text = f"""(float[n,4,6] x) => (float[n,4,6] y) {{
        {body} y = GroupNormalization <num_groups = 1> (t, w, w) }}"""
    model = model_of(text, 21, functions=functions, ir_version=10, w=np.full(4, 2, np.float32))
    repaired = repair_for_tensorrt(model, user_ops=[KERNEL.fusion])
    assert [repair.node for repair in repaired.repairs] == ["y"]
    outcome = fuse_with(KERNEL, repaired.model, reference=model)
    assert len(outcome.plugins) == 1
    assert "InstanceNormalization" in ops_of(outcome.fused)

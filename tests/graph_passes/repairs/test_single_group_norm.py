import numpy as np
import pytest

from support.graphs import assert_same_results, feed_for, fuse_checked, model_of, ops_of, vector
from support.repaired import assert_left_alone, assert_rtx_builds, repaired_unrun
from trt_fuse.graph_passes import expand


def model(opset, shape="[N,6,4,5]", kind="float", groups=1):
    text = f"""({kind}{shape} x) => ({kind}{shape} y) {{
        y = GroupNormalization<num_groups={groups}, epsilon=0.01>(x, scale, bias) }}"""
    count, dtype = 6 if opset >= 21 else groups, np.float32 if kind == "float" else np.float16
    scale, bias = (vector(count, dtype=dtype, seed=seed) for seed in (1, 2))
    return model_of(text, opset, scale=scale, bias=bias)


@pytest.mark.parametrize("opset", [18, 21])
@pytest.mark.parametrize("shape", ["[N,6,4,5]", "[2,6,T]", "[N,6,H,W,2]"])
@pytest.mark.parametrize("kind", ["float", "float16"])
def test_it_is_written_out_and_still_fused(opset, shape, kind):
    original = model(opset, shape, kind)
    result = repaired_unrun(original, "single_group_norm").model
    assert_same_results(original, result, feed_for(original))
    outcome = fuse_checked(result)
    assert outcome.attributes["groups"] == 1
    assert not {"InstanceNormalization", "Shape"} & set(outcome.ops)
    assert "GroupNormalization" not in ops_of(result) + ops_of(expand(outcome.fused))


def test_more_groups_stay():
    assert_left_alone(model(21, groups=2))


@pytest.mark.rtx
def test_tensorrt_builds_them():
    cases = {"18": model(18), "21": model(21), "half": model(18, kind="float16")}
    assert_rtx_builds(cases | {"rank 2": model(21, "[N,6]")})

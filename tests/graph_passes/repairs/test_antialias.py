import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from support.graphs import feed_for, model_of, ops_of, run
from support.repaired import assert_left_alone, assert_rtx_builds, repaired_unrun

KIND = "antialias"
COORDINATES = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
BY_SIZES, BY_SCALES = 'x, "", "", sizes', 'x, "", scales'
SAME_BATCH = "s = Shape<end=2>(x) sizes = Concat<axis=0>(s, pixels)"


def model(attributes, operands, before="", shape="[N,2,13,9]", kind="float", **constants):
    text = f"""({kind}{shape} x) => ({kind}[?,?,?,?] y) {{
        {before} y = Resize<antialias=1, {attributes}>({operands}) }}"""
    return model_of(text, 19, ir_version=9, **constants)


def assert_matches(original, shapes=None, tolerance=1e-5, in_runtime=True):
    result = repaired_unrun(original, KIND, shapes)
    assert "Resize" not in ops_of(result.model)
    feed = feed_for(original)
    (got,) = run(result.model, feed)
    wanted = ReferenceEvaluator(original.proto).run(None, feed)
    for want in wanted + (run(original, feed) if in_runtime else []):
        np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)
    return result


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("exclude", [0, 1])
def test_every_filter(mode, coordinates, exclude):
    attributes = f"""mode="{mode}", coordinate_transformation_mode="{coordinates}",
        exclude_outside={exclude}, cubic_coeff_a=-0.5"""
    for pixels in ([5, 4], [20, 3], [1, 9]):
        assert_matches(model(attributes, BY_SIZES, SAME_BATCH, pixels=np.array(pixels)))
    assert_matches(model(attributes, BY_SCALES, scales=np.float32([1, 1, 0.6, 1.7])))


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_axes_and_aspect_ratio(policy):
    attributes = f'mode="linear", axes=[3,2], keep_aspect_ratio_policy="{policy}"'
    assert_matches(model(attributes, BY_SIZES, sizes=np.array([4, 8])))


def test_channels_last():
    scales = np.float32([1, 0.5, 0.4, 1])
    assert_matches(model('mode="linear"', BY_SCALES, shape="[N,12,9,3]", scales=scales))


def test_a_crop_that_leaves_the_image():
    attributes = """mode="linear", axes=[2,3], extrapolation_value=7.0,
        coordinate_transformation_mode="tf_crop_and_resize" """
    roi, sizes = np.float32([0.2, -0.3, 1.4, 0.8]), np.array([6, 5])
    assert_matches(model(attributes, 'x, roi, "", sizes', roi=roi, sizes=sizes))


def test_fp16():
    half = model('mode="cubic"', BY_SIZES, SAME_BATCH, kind="float16", pixels=np.array([5, 4]))
    assert_matches(half, tolerance=2e-3, in_runtime=False)


def test_sizes_that_only_the_profile_fixes():
    dynamic = model('mode="linear"', BY_SIZES, SAME_BATCH, "[N,2,H,W]", pixels=np.array([2, 2]))
    assert assert_matches(dynamic, ({"x": (1, 2, 3, 3)}, {"x": (4, 2, 3, 3)})).needs_profile
    assert_left_alone(dynamic, ({"x": (1, 2, 3, 3)}, {"x": (1, 2, 6, 6)}), because="known sizes")


def test_upsampling_of_any_size_needs_no_filter():
    dynamic = model('mode="linear"', BY_SCALES, shape="[N,2,H,W]", scales=np.float32([1, 1, 2, 3]))
    result, feed = repaired_unrun(dynamic, KIND).model, feed_for(dynamic)
    np.testing.assert_allclose(run(result, feed)[0], run(dynamic, feed)[0], 1e-5, 1e-5)


@pytest.mark.rtx
def test_tensorrt_builds_them():
    assert_rtx_builds(
        {
            kind: model('mode="cubic"', BY_SIZES, SAME_BATCH, kind=kind, pixels=np.array([5, 20]))
            for kind in ("float", "float16", "bfloat16")
        }
    )

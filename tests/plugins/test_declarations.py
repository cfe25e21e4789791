"""What the plugins tell a builder, and what they refuse. None of it needs a GPU."""

import numpy as np
import pytest

from support.kernels import BF16, FLOATS, FP16, FP32, GEGLU, GROUP_NORM, LAYER_NORM, LOSS, PERMUTE
from support.op_cases import layer_norm, tensors
from support.ops import OP_CASES, rows
from support.ops.softmax_cross_entropy import loss
from trt_fuse.errors import TrtFuseError
from trt_fuse.plugins.gpu import GpuUnavailable, current_gpu
from trt_fuse.plugins.harness.host_api import PluginDeclined
from trt_fuse.plugins.host import Format, Layer, TensorSpec


@pytest.mark.parametrize(("op", "attributes", "inputs", "output"), rows("outputs"))
def test_the_shape_and_type_of_a_single_output(op, attributes, inputs, output):
    assert Layer(op, attributes, inputs).outputs == [output]


def test_permute_carries_dynamic_extents_to_their_new_places():
    layer = Layer(PERMUTE, {"perm": "2,0,1"}, tensors((9, 7, 9)), tensors((1, 7, 1)))
    layer.set_shapes(tensors((3, 7, 5)))
    assert layer.outputs == tensors((5, 3, 7))


@pytest.mark.parametrize("layout", Format)
def test_group_norm_keeps_its_format(layout):
    inputs = layer_norm(layout=layout)
    assert Layer(GROUP_NORM, {"groups": 3}, inputs).outputs == inputs[:1]


def test_geglu_halves_a_dynamic_last_axis():
    layer = Layer(GEGLU, {}, [TensorSpec((4, 64), BF16)], [TensorSpec((1, 2), BF16)])
    layer.set_shapes([TensorSpec((3, 10), BF16)])
    assert layer.outputs == [TensorSpec((3, 5), BF16)]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_layer_norm_outputs_are_channels_last(dtype):
    layer = Layer(LAYER_NORM, {"output_transposed": 1}, layer_norm(dtype=dtype))
    assert layer.outputs == [TensorSpec((2, 3, 5, 12), dtype)] * 2
    assert layer.workspace_bytes == 0


def test_hwc8_goes_in_and_linear_comes_out():
    layer = Layer(LAYER_NORM, {}, layer_norm(layout=Format.HWC8, gamma=FP32, beta=FP32))
    assert layer.outputs == [TensorSpec((2, 3, 5, 12), FP16, Format.LINEAR)]


@pytest.mark.parametrize(
    ("attributes", "shapes"),
    [
        ({"reduction": "none"}, [(4, 3)]),
        ({"reduction": "none", "axis": -2, "extra_output": "softmax"}, [(4, 3), (4, 7, 3)]),
        ({"reduction": "sum"}, [(1,)]),
        ({"extra_output": "log_softmax"}, [(1,), (4, 7, 3)]),
    ],
)
def test_the_loss_is_fp32_and_the_extra_output_is_like_the_logits(attributes, shapes):
    expected = [TensorSpec(*pair) for pair in zip(shapes, [FP32, FP16], strict=False)]
    assert Layer(LOSS, attributes, loss()).outputs == expected


def test_output_shapes_follow_dynamic_inputs():
    layer = Layer(LAYER_NORM, {}, layer_norm((8, 12, 64, 64)), layer_norm((1, 12, 1, 1)))
    layer.set_shapes(layer_norm((3, 12, 5, 9)))
    assert layer.outputs[0].shape == (3, 5, 9, 12)
    with pytest.raises(TrtFuseError, match="outside the range"):
        layer.set_shapes(layer_norm((9, 12, 5, 9)))
    with pytest.raises(TrtFuseError, match="no valid input shapes"):
        layer.enqueue([0, 0, 0], [0], 0, 0)


def test_shapes_that_disagree_only_at_run_time_are_refused_then():
    layer = Layer(LOSS, {}, loss((9, 7), (9,)), loss((1, 7), (1,)))
    with pytest.raises(TrtFuseError, match="labels"):
        layer.set_shapes(loss((5, 7), (4,)))


def test_the_workspace_covers_the_largest_shape():
    static = Layer(LOSS, {}, loss((10**6, 7), (10**6,)))
    dynamic = Layer(LOSS, {}, loss((10**6, 7), (10**6,)), loss((1, 7), (1,)))
    assert (
        dynamic.workspace_bytes == static.workspace_bytes > Layer(LOSS, {}, loss()).workspace_bytes
    )


@pytest.mark.parametrize(
    ("op", "inputs"), [(op, inputs) for op in OP_CASES for inputs in OP_CASES[op].declined]
)
def test_types_and_formats_that_no_kernel_takes_are_declined(op, inputs):
    with pytest.raises(PluginDeclined):
        Layer(op, {}, inputs)


@pytest.mark.parametrize(
    ("op", "attributes", "inputs", "message"),
    [*rows("refused"), ("Softmax", {}, loss(), "no op named Softmax")],
)
def test_a_refusal_names_its_cause(op, attributes, inputs, message, capfd):
    with pytest.raises(TrtFuseError, match=message):
        Layer(op, attributes, inputs)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("width", [np.int32, np.int64])
def test_an_integer_field_may_have_either_width(width):
    assert (
        Layer(LOSS, {"ignore_index": width(-100)}, loss()).serialized_fields["ignore_index"] == -100
    )


@pytest.mark.parametrize("op", OP_CASES)
def test_serialized_fields_come_back_whole(op):
    fields, inputs = OP_CASES[op].stored_fields, OP_CASES[op].stored_inputs
    assert Layer(op, fields, inputs).serialized_fields == fields


def test_fields_from_a_later_release_are_refused_as_such():
    with pytest.raises(TrtFuseError, match=r"format 2.*upgrade trt-fuse"):
        Layer(LOSS, {"new_attribute": 1, "format_version": 2}, loss())


def test_timings_are_shared_only_between_equal_attributes():
    epsilons = [np.float32(1e-5), np.float32(1e-5), np.nextafter(np.float32(1e-5), np.float32(1))]
    first, same, other = (
        Layer(LAYER_NORM, {"epsilon": e}, layer_norm()).timing_cache_id for e in epsilons
    )
    assert first == same != other


def test_a_launch_without_a_gpu_gets_a_message():
    try:
        current_gpu()
    except GpuUnavailable:
        with pytest.raises(TrtFuseError, match="TransposeLayerNorm: looking for a GPU"):
            Layer(LAYER_NORM, {}, layer_norm()).enqueue([16, 16, 16], [16], 0, 0)
    else:
        pytest.skip("this machine has a GPU")

"""What the plugins tell a builder, and what they refuse. None of it needs a GPU."""

import numpy as np
import pytest

from support.kernels import (
    ADD_LAYER_NORM,
    BF16,
    BMM,
    FLOATS,
    FP16,
    FP32,
    GEGLU,
    GROUP_NORM,
    LAYER_NORM,
    LINEAR_LOSS,
    LOSS,
    MATMUL,
    PERMUTE,
    SOFTMAX,
)
from trt_fuse.errors import TrtFuseError
from trt_fuse.plugins.gpu import GpuUnavailable, current_gpu
from trt_fuse.plugins.harness.host_api import PluginDeclined
from trt_fuse.plugins.host import Format, Layer, TensorSpec

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)


def layer_norm(shape=(2, 12, 3, 5), dtype=FP16, layout=Format.LINEAR, gamma=None, beta=None):
    parameters = [TensorSpec(shape[1:2], wanted or dtype) for wanted in (gamma, beta)]
    return [TensorSpec(shape, dtype, layout), *parameters]


def loss(logits=(4, 7, 3), labels=(4, 3), dtype=FP16, label_dtype=INT64):
    return [TensorSpec(logits, dtype), TensorSpec(labels, label_dtype)]


def add_layer_norm(residual=(2, 5, 12), dtype=FP16):
    return [TensorSpec((2, 5, 12), FP16), TensorSpec(residual, dtype), *layer_norm()[1:]]


def tensors(*shapes, dtype=FP16):
    return [TensorSpec(shape, dtype) for shape in shapes]


def linear_loss(x=(2, 5, 8), weight=(11, 8), labels=(2, 5), label_dtype=INT64):
    return [*tensors(x, weight), TensorSpec(labels, label_dtype)]


@pytest.mark.parametrize(
    ("op", "attributes", "inputs", "output"),
    [
        (SOFTMAX, {"axis": 0}, tensors((4, 7), dtype=BF16), TensorSpec((4, 7), BF16)),
        (PERMUTE, {"perm": "0"}, tensors((4,), dtype=INT32), TensorSpec((4,), INT32)),
        (PERMUTE, {"perm": "1,2,0"}, tensors((4, 7, 3), dtype=INT64), TensorSpec((7, 3, 4), INT64)),
        (MATMUL, {}, tensors((2, 5, 8), (8, 3)), TensorSpec((2, 5, 3), FP16)),
        (BMM, {"transpose_b": 1}, tensors((2, 5, 8), (2, 3, 8)), TensorSpec((2, 5, 3), FP16)),
        (LINEAR_LOSS, {}, linear_loss(), TensorSpec((1,), FP32)),
        (LINEAR_LOSS, {"reduction": "none"}, linear_loss(), TensorSpec((2, 5), FP32)),
    ],
)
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
    ("op", "inputs"),
    [
        (LAYER_NORM, layer_norm(dtype=INT32)),
        (LAYER_NORM, layer_norm(dtype=FP32, layout=Format.HWC8)),
        (LAYER_NORM, layer_norm(dtype=BF16, layout=Format.HWC8)),
        (LAYER_NORM, layer_norm((2, 12, 5), layout=Format.HWC8)),
        (LAYER_NORM, layer_norm((2, 12, 5, 5, 5), layout=Format.HWC8)),
        (LAYER_NORM, layer_norm(gamma=BF16, beta=BF16)),
        (LAYER_NORM, layer_norm(gamma=FP32)),
        (GROUP_NORM, layer_norm((1, 4128, 2, 2), layout=Format.HWC8)),
        (ADD_LAYER_NORM, add_layer_norm(dtype=FP32)),
        (GEGLU, [TensorSpec((2, 8), INT32)]),
        (LOSS, loss(dtype=INT32)),
        (LOSS, loss(label_dtype=FP16)),
        (LOSS, loss(labels=(4, 7, 3))),
        (LOSS, loss(labels=(4, 7, 3), label_dtype=BF16)),
        (LOSS, [TensorSpec((4, 7, 3), FP16, Format.HWC8), loss()[1]]),
        (SOFTMAX, tensors((2, 8), dtype=INT32)),
        (SOFTMAX, layer_norm(layout=Format.HWC8)[:1]),
        (MATMUL, tensors((2, 8), (8, 3), dtype=INT32)),
        (BMM, [TensorSpec((2, 5, 8), FP16), TensorSpec((2, 8, 3), BF16)]),
        (LINEAR_LOSS, linear_loss(label_dtype=FP16)),
    ],
)
def test_types_and_formats_that_no_kernel_takes_are_declined(op, inputs):
    with pytest.raises(PluginDeclined):
        Layer(op, {}, inputs)


@pytest.mark.parametrize(
    ("op", "attributes", "inputs", "message"),
    [
        (LAYER_NORM, {"epsilon": -1.0}, layer_norm(), "epsilon must be"),
        (LAYER_NORM, {"epsilon": np.nan}, layer_norm(), "epsilon must be"),
        (LAYER_NORM, {"epsilon": 1}, layer_norm(), "'epsilon' must be a float"),
        (LAYER_NORM, {"epsilon": [1.0, 2.0]}, layer_norm(), "must be a single value"),
        (LAYER_NORM, {"output_transposed": 2}, layer_norm(), "must be 0 or 1"),
        (LAYER_NORM, {"eps": 1.0}, layer_norm(), "'eps' is unknown"),
        (LAYER_NORM, {}, layer_norm()[:2], "inputs don't match"),
        (LAYER_NORM, {}, layer_norm((2, 12)), "at least 3 axes"),
        (LAYER_NORM, {}, layer_norm()[:1] + layer_norm((2, 11))[1:], "one value for each channel"),
        (LAYER_NORM, {}, layer_norm((1, 2**30 + 1, 1)), "at most 2.30 channels"),
        (LOSS, {"reduction": "max"}, loss(), "one of none, sum, mean"),
        (LOSS, {"reduction": 1}, loss(), "must be a string"),
        (LOSS, {"ignore_index": 2**40 + 5}, loss(), "must fit in 32 bits"),
        (LOSS, {"label_smoothing": 1.5}, loss(), "from 0 to 1"),
        (LOSS, {"from_probabilities": 1, "extra_output": "softmax"}, loss(), "rules out"),
        (LOSS, {"axis": 3}, loss(), "beyond the input's rank"),
        (LOSS, {"weighted": 1}, loss(), "inputs don't match"),
        (LOSS, {"weighted": 1}, [*loss(), TensorSpec((6,), FP32)], "one value for each class"),
        (LOSS, {}, loss(labels=(4, 7)), "labels must have"),
        (LOSS, {}, loss((4, 0), (4,)), "1 to 2.30 classes"),
        (GROUP_NORM, {"groups": 0}, layer_norm(), "at least 1"),
        (GROUP_NORM, {"groups": 5}, layer_norm(), "must divide"),
        (GROUP_NORM, {"groups": 1}, layer_norm((1, 12, 2**14, 2**14)), "at most 2.30 values"),
        (
            GROUP_NORM,
            {"groups": 3, "with_addend": 1},
            [*layer_norm(), TensorSpec((3, 12), FP16)],
            "addend must be",
        ),
        (ADD_LAYER_NORM, {}, add_layer_norm((1, 5, 12)), "must have X's shape"),
        (
            ADD_LAYER_NORM,
            {"with_bias": 1},
            [*add_layer_norm(), TensorSpec((5,), FP16)],
            "the bias must",
        ),
        (GEGLU, {}, [TensorSpec((2, 7), FP16)], "must be even"),
        (SOFTMAX, {"axis": -3}, tensors((2, 7)), "beyond the input's rank"),
        (SOFTMAX, {"scale": np.inf}, tensors((2, 7)), "scale must be finite"),
        (SOFTMAX, {}, tensors((1, 2**30 + 1)), "at most 2.30 values"),
        (PERMUTE, {}, tensors((2, 7)), "perm must list 1 to 8 axes"),
        (PERMUTE, {"perm": "0,0"}, tensors((2, 7)), "each axis once"),
        (PERMUTE, {"perm": "0,2"}, tensors((2, 7)), "'2' is not an integer from 0 to 1"),
        (PERMUTE, {"perm": "-1,0"}, tensors((2, 7)), "'-1' is not an integer from 0 to 1"),
        (PERMUTE, {"perm": "0,2,1"}, tensors((2, 7)), "one entry for each of the input's axes"),
        (MATMUL, {}, tensors((2, 8), (7, 3)), "inner extents differ"),
        (MATMUL, {}, tensors((2, 8), (1, 8, 3)), "the second 2"),
        (BMM, {}, tensors((2, 5, 8), (1, 8, 3)), "batch extents differ"),
        (LINEAR_LOSS, {}, linear_loss(weight=(8, 11)), "the weight .classes, hidden"),
        (LINEAR_LOSS, {}, linear_loss(labels=(2, 4)), "labels must have"),
        ("Softmax", {}, loss(), "no op named Softmax"),
    ],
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


# As engines hold them. Later releases must go on reading these.
FORMAT_1 = {
    LAYER_NORM: {"epsilon": np.float32(1e-6), "output_transposed": 1, "format_version": 1},
    LOSS: {
        "axis": -2,
        "weighted": 1,
        "reduction": "sum",
        "ignore_index": -100,
        "label_smoothing": np.float32(0.1),
        "from_probabilities": 0,
        "extra_output": "log_softmax",
        "format_version": 1,
    },
    GROUP_NORM: {
        "groups": 3,
        "epsilon": np.float32(1e-6),
        "activation": "silu",
        "with_addend": 0,
        "format_version": 1,
    },
    ADD_LAYER_NORM: {"epsilon": 0.5, "with_bias": 0, "output_sum": 1, "format_version": 1},
    GEGLU: {"approximate": "tanh", "gate_first": 1, "format_version": 1},
    SOFTMAX: {"axis": -2, "log": 1, "scale": 0.125, "format_version": 1},
    PERMUTE: {"perm": "0,2,1", "format_version": 1},
    MATMUL: {"transpose_b": 1, "format_version": 1},
    BMM: {"transpose_b": 1, "format_version": 1},
    LINEAR_LOSS: {"with_bias": 1, "reduction": "sum", "ignore_index": -100, "format_version": 1},
}
INPUTS = {
    GROUP_NORM: layer_norm(),
    ADD_LAYER_NORM: add_layer_norm(),
    GEGLU: add_layer_norm()[:1],
    LAYER_NORM: layer_norm(),
    LOSS: [*loss(), TensorSpec((7,), FP32)],
    SOFTMAX: tensors((2, 5, 8)),
    PERMUTE: tensors((2, 5, 8)),
    MATMUL: tensors((5, 8), (3, 8)),
    BMM: tensors((2, 5, 8), (2, 3, 8)),
    LINEAR_LOSS: [*linear_loss(), *tensors((11,))],
}


@pytest.mark.parametrize("op", FORMAT_1)
def test_serialized_fields_come_back_whole(op):
    assert Layer(op, FORMAT_1[op], INPUTS[op]).serialized_fields == FORMAT_1[op]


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

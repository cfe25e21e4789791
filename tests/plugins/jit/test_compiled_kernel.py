"""The plugin that carries compiled code, with hand-written bodies in place of a pass's."""

import functools
import itertools

import numpy as np
import pytest

from support.kernels import BF16, FP16, FP32, Placed, addresses, floats, normal, run_misaligned
from trt_fuse.builder.kernels.compile import compile_programs
from trt_fuse.errors import InputError, TrtFuseError
from trt_fuse.plugins.harness import accuracy
from trt_fuse.plugins.harness.cuda_graph import CapturedGraph
from trt_fuse.plugins.harness.device_memory import DeviceMemory
from trt_fuse.plugins.harness.host_api import PluginDeclined
from trt_fuse.plugins.harness.numpy_run import run_plugin, specs_of
from trt_fuse.plugins.host import Format, Layer, TensorSpec
from trt_fuse.plugins.jit import nvrtc
from trt_fuse.plugins.jit.extent import Extent, symbolic_shapes
from trt_fuse.plugins.jit.program import (
    PLUGIN_FIELDS,
    Launch,
    Program,
    Requirement,
    kernel_program,
    pointwise_program,
)
from trt_fuse.plugins.library import COMPILED_OP

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)

ROW_SUMS = """__global__ void row_sums(Input0 x, Input1 w, Output0 y) {
  extern __shared__ float scratch[];
  int64_t const row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= y.size()) return;
  float& sum = scratch[last_slot - threadIdx.x] = start;
  for (int64_t i = 0; i < x.shape[1]; ++i) sum += x[row * x.shape[1] + i] * w[i];
  y[row] = sum;
}"""


@functools.cache
def code_of(source):
    (fields,) = compile_programs([Program(source, ())], cache=False)
    return fields


def compiled(program):
    return dict(program.fields) | code_of(program.source)


def multiply_add(dtype, ranks):
    return compiled(pointwise_program("out0 = in0 * in1 + in2;", [dtype] * 3, [dtype], ranks))


def row_sums(source=ROW_SUMS, **changes):
    x, w = symbolic_shapes([2, 1])
    settings = {
        "output_shapes": [[x[0]]],
        "blocks": x[0].ceil_div(64),
        "threads": 64,
        "shared_bytes": 60000,  # more than a kernel gets without asking
        "requirements": [Requirement("a weight for each column", x[1:], w)],
    }
    return kernel_program(
        source,
        "my kernels/sum.py",
        10,
        "row_sums",
        [FP16, FP32],
        [FP32],
        [2, 1],
        Launch(**settings | changes),
        {"start": 0.5, "last_slot": 14999},
    )


def specs(*shapes, dtype=FP16):
    return [TensorSpec(shape, dtype) for shape in shapes]


def row_specs(rows, columns, weights=None):
    return [TensorSpec((rows, columns), FP16), TensorSpec((weights or columns,), FP32)]


def assert_multiply_add(actual, inputs):
    a, b, c = (array.astype(np.float64) for array in inputs)
    problem = accuracy.disagreement(actual, np.asarray(a * b + c))
    assert not problem, f"{[array.shape for array in inputs]}: {problem}"


def test_an_engine_stores_every_field_whole():
    fields = compiled(row_sums())
    layer = Layer(COMPILED_OP, fields, row_specs(3, 5))
    assert layer.serialized_fields == fields | {"format_version": 1}
    assert set(fields) == set(PLUGIN_FIELDS)


def test_the_timing_cache_tells_kernels_apart_without_holding_their_code():
    programs = [row_sums(), row_sums(ROW_SUMS.replace("sum +=", "sum -="))]
    first, second = (Layer(COMPILED_OP, compiled(p), row_specs(3, 5)) for p in programs)
    assert first.timing_cache_id != second.timing_cache_id
    assert len(first.timing_cache_id) < 500


def test_dynamic_extents_broadcast_as_numpy_does():
    smallest, largest = specs((0, 0), (0, 1), (0,)), specs((9, 9), (9, 1), (9,))
    layer = Layer(COMPILED_OP, multiply_add(FP16, [2, 2, 1]), largest, smallest)
    for a, b, c, d in itertools.product([0, 1, 4], repeat=4):
        shapes = [(a, b), (c, 1), (d,)]
        try:
            expected = np.broadcast_shapes(*shapes)
        except ValueError:
            with pytest.raises(TrtFuseError, match="don't broadcast"):
                layer.set_shapes(specs(*shapes))
        else:
            layer.set_shapes(specs(*shapes))
            assert layer.outputs[0].shape == expected


def test_formulas_agree_with_python():
    def formulas(n, m, up, least, most):
        return [
            n + 2 * m,
            40 + (m - n) // 4,
            up(n, m),
            9 + up(m - n, 4),
            least(n, m),
            most(n, 5),
            n % m,
        ]

    (n, m), _ = symbolic_shapes([2, 1])
    program = row_sums(
        output_shapes=[formulas(n, m, Extent.ceil_div, Extent.minimum, Extent.maximum)]
    )
    layer = Layer(COMPILED_OP, compiled(program), row_specs(30, 30), row_specs(1, 1))
    for n, m in [(1, 1), (7, 2), (8, 4), (3, 30)]:
        layer.set_shapes(row_specs(n, m))
        assert list(layer.outputs[0].shape) == formulas(n, m, lambda a, b: -(-a // b), min, max)


@pytest.mark.parametrize(
    "use", [bool, range, lambda n: n == 1, lambda n: min(n, 4), lambda n: n * 0.5]
)
def test_a_symbolic_size_refuses_what_it_cannot_mean(use):
    ((extent,),) = symbolic_shapes([1])
    with pytest.raises(TypeError, match="a size"):
        use(extent)


def test_inputs_that_the_kernel_was_not_made_for_are_refused():
    fields = compiled(row_sums())
    with pytest.raises(TrtFuseError, match=r"row_sums requires two sizes .* 5 and 6"):
        Layer(COMPILED_OP, fields, row_specs(3, 5, weights=6))
    with pytest.raises(TrtFuseError, match="rank"):
        Layer(COMPILED_OP, fields, [TensorSpec((5,), FP16), TensorSpec((5,), FP32)])
    with pytest.raises(PluginDeclined):
        Layer(COMPILED_OP, fields, specs((3, 5), (5,), dtype=FP32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cubin": ""}, "carries no code"),
        ({"cubin": "not base64"}, "must be base64"),
        ({"cubin": "AAAA"}, "not compiled code"),
        ({"target": "sm_90"}, "not an integer"),
        ({"inputs": "float16,float32"}, "a type and a rank"),
        ({"outputs": "bool"}, "type is unknown"),
        ({"output_shapes": "x0.0;x0.0"}, "one shape"),
        ({"output_shapes": "x0.2"}, "from 0 to 1"),
        ({"output_shapes": "x2.0"}, "from 0 to 1"),
        ({"output_shapes": "x0.0 +"}, "lacks an operand"),
        ({"output_shapes": "x0.0 1"}, "one value"),
        ({"output_shapes": "x0.0 4 -"}, "negative"),
        ({"requirements": "1 0 floor_div,1"}, "not positive"),
        ({"requirements": f"{2**62} 4 *,1"}, "overflows"),
        ({"launch": "1,64"}, "three formulas"),
    ],
)
def test_damaged_fields_are_refused(change, message):
    with pytest.raises(TrtFuseError, match=message):
        Layer(COMPILED_OP, compiled(row_sums()) | change, row_specs(3, 5))


def test_a_compile_error_cites_the_authors_line():
    with pytest.raises(InputError, match=r"my kernels/sum.py\(16\): error: .*total"):
        compiled(row_sums(ROW_SUMS.replace("y[row] = sum", "y[row] = total")))


@pytest.mark.parametrize("change", [("void row_sums", "void sums"), ("Input1 w", "float* w")])
def test_a_kernel_with_another_name_or_signature_is_refused(change):
    with pytest.raises(InputError, match=r"sum.py:10: .*row_sums\(Input0, Input1, Output0\)"):
        compiled(row_sums(ROW_SUMS.replace(*change)))


@pytest.mark.gpu
class TestOnAGpu:
    @floats
    @pytest.mark.parametrize("count", [0, 1, 7, 8, 9, 1023, 2048, 2049, 4096, 4103, 100003])
    def test_inputs_of_one_shape(self, dtype, count):
        inputs = list(normal((3, count), dtype))
        (y,) = run_plugin(COMPILED_OP, multiply_add(dtype, [1, 1, 1]), inputs)
        assert_multiply_add(y, inputs)

    @floats
    @pytest.mark.parametrize("shape", [(3, 5, 16), (3, 5, 7), (2, 3, 4), (9, 33, 40), (1, 1, 1)])
    def test_every_broadcast(self, dtype, shape):
        masks = list(itertools.product([False, True], repeat=3))
        for first, second in itertools.product(masks, repeat=2):
            shapes = [np.where(first, shape, 1), np.where(second, shape, 1), ()]
            inputs = [np.asarray(normal(tuple(s), dtype, seed)) for seed, s in enumerate(shapes)]
            (y,) = run_plugin(COMPILED_OP, multiply_add(dtype, [3, 3, 0]), inputs)
            assert_multiply_add(y, inputs)

    def test_eight_axes_that_do_not_merge(self):
        inputs = [normal((2, 1, 3, 1) * 2, FP16), normal((1, 2, 1, 8) * 2, FP16), normal(8, FP16)]
        (y,) = run_plugin(COMPILED_OP, multiply_add(FP16, [8, 8, 1]), inputs)
        assert_multiply_add(y, inputs)

    @pytest.mark.parametrize("bias_shape", [(5, 64), (1, 64), (5, 1)])
    def test_each_tensor_may_be_misaligned(self, bias_shape):
        inputs = [*normal((2, 5, 64), FP16), normal(bias_shape, FP16, 1)]
        for offsets in np.eye(4, dtype=int).tolist():
            (y,) = run_misaligned(COMPILED_OP, multiply_add(FP16, [2, 2, 2]), inputs, offsets)
            assert_multiply_add(y, inputs)

    def test_tensors_of_every_type_together(self):
        body = "out0 = in0 + in1; out1 = in2 + in3; out2 = in1; out3 = in3 * 2;"
        types = [FP16, BF16, INT64, INT32], [FP32, INT64, FP16, INT32]
        a, b = normal(5003, FP16), normal(5003, BF16, 1)
        c, d = np.arange(5003) + 2**60, np.arange(5003, dtype=INT32)
        fields = compiled(pointwise_program(body, *types, [1] * 4))
        expected = [a.astype(FP32) + b.astype(FP32), c + d, b.astype(FP32).astype(FP16), d * 2]
        for actual, wanted in zip(
            run_plugin(COMPILED_OP, fields, [a, b, c, d]), expected, strict=True
        ):
            np.testing.assert_array_equal(actual, wanted, strict=True)

    def test_code_for_the_oldest_gpu_runs_from_its_ptx_and_rounds_to_even(self):
        program = pointwise_program("out0 = in0;", [FP32], [BF16], [1])
        fields = dict(program.fields) | nvrtc.compile_source(program.source, 75)
        x = np.array([1 + 2**-8, 1 + 3 * 2**-8, 1.004, -3.4e38, np.inf, np.nan, 1e-40], FP32)
        (y,) = run_plugin(COMPILED_OP, fields, [x])
        np.testing.assert_array_equal(y.astype(FP32), x.astype(BF16).astype(FP32))

    def test_code_for_a_newer_gpu_is_refused_with_the_remedy(self):
        with pytest.raises(TrtFuseError, match=r"compiled for sm_999 .* run trt-fuse again"):
            Layer(COMPILED_OP, compiled(row_sums()) | {"target": "999"}, row_specs(3, 5))

    @pytest.mark.parametrize("shape", [(130, 9), (4, 0), (0, 4)])
    def test_a_kernel_that_takes_tensors(self, shape):
        x, w = normal(shape, FP16), normal(shape[1], FP32)
        (y,) = run_plugin(COMPILED_OP, compiled(row_sums()), [x, w])
        assert not accuracy.disagreement(y, x.astype(np.float64) @ w + 0.5)

    def test_a_block_of_too_many_threads_is_refused(self):
        with pytest.raises(TrtFuseError, match="1 to 1024 threads"):
            run_plugin(
                COMPILED_OP,
                compiled(row_sums(threads=1025)),
                [normal((2, 2), FP16), normal(2, FP32)],
            )

    def test_the_first_launch_can_be_captured_and_waits_for_the_one_before(self):
        x = np.arange(2**20, dtype=INT32)
        fields = compiled(pointwise_program("out0 = in0 + 17;", [INT32], [INT32], [1]))
        layer = Layer(COMPILED_OP, fields, specs_of([x], Format.LINEAR))
        buffers = [Placed(layer.inputs[0]).write(x), Placed(layer.outputs[0])]

        def chain(stream):
            for step in range(50):
                source, target = addresses(buffers[:: -1 if step % 2 else 1])
                layer.enqueue([source], [target], 0, stream)

        graph = CapturedGraph(chain)
        graph.launch()
        graph.stream.sync()
        np.testing.assert_array_equal(buffers[0].read_stored(), x + 50 * 17)

    @pytest.mark.slow
    @pytest.mark.parametrize("columns", [2**16, 2**16 + 1])
    def test_more_than_2_to_the_31_elements(self, columns):
        inputs = [normal((2**15 + 1, 1), FP16), normal((1, columns), FP16, 1), normal(1, FP16, 2)]
        layer = Layer(COMPILED_OP, multiply_add(FP16, [2, 2, 1]), specs_of(inputs, Format.LINEAR))
        sources, y = list(map(DeviceMemory.holding, inputs)), DeviceMemory(layer.outputs[0].nbytes)
        layer.enqueue(addresses(sources), [y.address], 0, 0)
        last_rows = y.read(FP16, layer.outputs[0].nbytes - 4 * columns).reshape(2, columns)
        assert_multiply_add(last_rows, [inputs[0][-2:], *inputs[1:]])

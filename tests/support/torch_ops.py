"""Calls of every PyTorch operator, and what each computes in plain PyTorch."""

import contextlib
import importlib
from dataclasses import dataclass, field

import numpy as np
import torch

import trt_fuse
import trt_fuse.torch
from support.torch_cases import ROWS, C, Labels, X, ones
from trt_fuse.plugins.harness import accuracy
from trt_fuse.plugins.ops import SPECS
from trt_fuse.torch.call import NUMPY_TYPES

ops = torch.ops.trt_fuse

trt_fuse.torch.make_operator(
    "(x, shift) => (y, z) { y = Add(x, shift) z = Relu(y) }", "shift_and_relu"
)
PAIR_SUMS = trt_fuse.Kernel(
    "pair_sums",
    source=r"""
        __global__ void pair_sums(Input0 x, Output0 y) {
          int64_t const i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
          if (i < y.size()) y[i] = (float(x[2 * i]) + float(x[2 * i + 1])) * gain;
        }
    """,
    definition="""
        <domain: "tests", opset_import: ["" : 18]>
        PairSums <gain: float = 1.0> (x) => (y) {
            pairs_shape = Constant <value_ints = [0, -1, 2]> ()
            last = Constant <value_ints = [2]> ()
            factor = Constant <value_float: float = @gain> ()
            wide = Cast <to = 1> (x)
            pairs = Reshape(wide, pairs_shape)
            sums = ReduceSum <keepdims = 0> (pairs, last)
            scaled = Mul(sums, factor)
            y = CastLike(scaled, x)
        }
    """,
    ranks=[2],
    requires=lambda x: {"whole pairs": (x.shape[1] % 2, 0)},
    outputs=lambda x: [(x.shape[0], x.shape[1] // 2)],
    blocks=lambda x: x.size.ceil_div(512),
)
trt_fuse.torch.make_operator(PAIR_SUMS)


_OPS = [importlib.import_module(f"support.torch_cases.{name}") for name in SPECS]
PLAIN = {name: function for op in _OPS for name, function in op.PLAIN.items()} | {
    "add_with_bias": lambda x, residual, bias: [x + bias + residual],
    "swaps_add_bias": lambda x, bias: [x + bias],
    "swaps_multiply": lambda x, factor: [x * factor],
    "shift_and_relu": lambda x, shift: [x + shift, torch.relu(x + shift)],
    "pair_sums": lambda x, gain=1.0: [x.unflatten(1, (-1, 2)).sum(2) * gain],
}
REFUSALS = [
    *(row for op in _OPS for row in op.REFUSALS),
    ("shift_and_relu", (X, C), "inputs that broadcast"),
    ("pair_sums", (ones(2, 3),), "the shapes that its kernel at .* requires"),
    ("pair_sums", (X,), "rank"),
]
COMPILED = ("add_with_bias", "swaps_add_bias", "swaps_multiply", "shift_and_relu", "pair_sums")


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def in_float64(name, *args, **kwargs):
    def widened(x):
        if not isinstance(x, torch.Tensor):
            return x
        return x.detach().cpu().double() if x.is_floating_point() else x.cpu()

    return PLAIN[name](*map(widened, args), **kwargs)


@contextlib.contextmanager
def cpu_kernels():
    """Lets the operators run on the CPU, with their own checks and layouts. Yields a log."""
    calls = []

    def kernel(name):
        def on_meta(x):
            if not isinstance(x, torch.Tensor):
                return x
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

        def run(*args, **kwargs):
            calls.append((name, args))
            described = listed(getattr(ops, name)(*map(on_meta, args), **kwargs))
            pairs = zip(described, in_float64(name, *args, **kwargs), strict=False)
            outputs = [torch.empty_like(like, device="cpu").copy_(y) for like, y in pairs]
            return outputs[0] if len(outputs) == 1 else tuple(outputs)

        return run

    with torch.library._scoped_library("trt_fuse", "IMPL") as library:
        for name in PLAIN:
            library.impl(name, kernel(name), "CPU")
        yield calls


@dataclass(frozen=True)
class Case:
    """An "n" in a shape is the batch."""

    name: str
    shapes: list
    options: dict = field(default_factory=dict)

    def __str__(self):
        return "-".join([self.name, *self.options])

    @property
    def op(self):
        return getattr(ops, self.name).default

    def inputs(self, dtype=torch.float32, device="cpu", batch=3, seed=0):
        random = torch.Generator().manual_seed(seed)

        def make(given):
            if isinstance(given, Labels):
                return torch.randint(given.classes, sized(given.shape), generator=random)
            return torch.randn(sized(given), generator=random).to(dtype)

        def sized(shape):
            return [batch if size == "n" else size for size in shape]

        return [make(given).to(device) for given in self.shapes]

    def batched(self):
        return [getattr(given, "shape", given)[0] == "n" for given in self.shapes]

    def __call__(self, *inputs):
        return listed(self.op(*inputs, **self.options))

    def assert_right(self, outputs, inputs):
        """To the tolerance that the plugins' own tests have."""
        assert len(outputs) == len(self.op._schema.returns)
        expected = in_float64(self.name, *inputs, **self.options)
        is_real = self.name in SPECS and outputs[0].is_cuda  # the CPU's stand-ins are exact
        limit = SPECS[self.name].error_limit if is_real else None
        for index, (actual, wanted) in enumerate(zip(outputs, expected, strict=False)):
            problem = accuracy.disagreement(
                np.atleast_1d(as_numpy(actual)), np.atleast_1d(wanted.numpy()), limit
            )
            assert actual.shape == wanted.shape
            assert not problem, f"{self}, output {index}: {problem}"


def as_numpy(tensor):
    wide = tensor.detach().cpu().double() if tensor.is_floating_point() else tensor.cpu()
    return wide.numpy().astype(NUMPY_TYPES[tensor.dtype])


CASES = [
    *(Case(*row) for op in _OPS for row in op.CASES),
    Case("add_with_bias", [ROWS, ROWS, (24,)]),
    Case("swaps_add_bias", [ROWS, (24,)]),
    Case("swaps_multiply", [ROWS, (5, 1)]),
    Case("shift_and_relu", [ROWS, (5, 1)]),
    Case("pair_sums", [("n", 10)], {"gain": 1.5}),
]


def first_case(name):
    return next(case for case in CASES if case.name == name)


def _shifted(x):
    """Dense, one element into its storage."""
    storage = x.new_empty(x.numel() + 1)
    return storage.as_strided(x.shape, x.stride(), 1).copy_(x)


def _channels_last(x):
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": _channels_last,
    "offset": _shifted,
    "channels_last_offset": lambda x: _shifted(_channels_last(x)),
    "channels_last_crop": lambda x: _channels_last(torch.cat([x, x], -1))[..., : x.shape[-1]],
    "steps": lambda x: torch.stack([x, x], -1)[..., 0],
    "reversed_axes": lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
    "expanded": lambda x: _channels_last(x)[:1].expand(x.shape),
}


class AllCases(torch.nn.Module):
    """Takes every case's inputs in a row, and returns every result."""

    def __init__(self, cases=CASES):
        super().__init__()
        self.calls = [(case.op, len(case.shapes), case.options) for case in cases]
        self.cases = cases

    def forward(self, *inputs):
        outputs, start = [], 0
        for op, count, options in self.calls:
            outputs += listed(op(*inputs[start : start + count], **options))
            start += count
        return tuple(outputs)

    def inputs(self, *args, **kwargs):
        return tuple(x for case in self.cases for x in case.inputs(*args, **kwargs))

    def assert_right(self, outputs, inputs):
        outputs, inputs = iter(outputs), iter(inputs)
        for case in self.cases:
            results = [next(outputs) for _ in case.op._schema.returns]
            case.assert_right(results, [next(inputs) for _ in case.shapes])
        assert not list(outputs)

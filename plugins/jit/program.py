"""A kernel before it is compiled: its source, and how the plugin is to call it."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from trt_fuse.errors import InputError
from trt_fuse.plugins.jit.extent import Extent, postfix_of
from trt_fuse.plugins.jit.nvrtc import CODE_FIELDS, Source
from trt_fuse.plugins.spec import MAX_RANK

PLUGIN_FIELDS = (
    "convention",
    "inputs",
    "outputs",
    "function",
    "output_shapes",
    "launch",
    "requirements",
    *CODE_FIELDS,
)

MAX_POINTWISE_INPUTS, MAX_POINTWISE_OUTPUTS = 8, 4
MAX_TENSORS = 32

# How each type is stored, and what arithmetic on it is done in.
_CUDA_TYPES = {
    "float32": ("float", "float"),
    "float16": ("trt_fuse::Half", "float"),
    "bfloat16": ("trt_fuse::BFloat16", "float"),
    "int32": ("int32_t", "int32_t"),
    "int64": ("int64_t", "int64_t"),
}

Size = Extent | int


@dataclass(frozen=True)
class Requirement:
    need: str
    left: tuple[Size, ...]
    right: tuple[Size, ...]


@dataclass(frozen=True)
class Launch:
    requirements: tuple[Requirement, ...]
    output_shapes: tuple[tuple[Size, ...], ...]
    blocks: Size
    threads: Size
    shared_bytes: Size


@dataclass(frozen=True)
class Program:
    source: Source
    fields: tuple[tuple[str, str], ...]  # all of the plugin's fields except the code


def pointwise_program(
    body: str,
    input_types: Sequence[DTypeLike],
    output_types: Sequence[DTypeLike],
    input_ranks: Sequence[int],
) -> Program:
    """Wraps `body` in a pointwise kernel.

    `body` reads in0, in1... and assigns out0, out1... for one element.
    Every output has the broadcast shape of all inputs. Ranks don't affect the source.
    """
    inputs, outputs = _names(input_types), _names(output_types)
    if not (0 < len(inputs) <= MAX_POINTWISE_INPUTS and 0 < len(outputs) <= MAX_POINTWISE_OUTPUTS):
        raise InputError(
            f"A pointwise kernel has 1 to {MAX_POINTWISE_INPUTS} inputs and 1 to "
            f"{MAX_POINTWISE_OUTPUTS} outputs, not {len(inputs)} and {len(outputs)}."
        )
    parameters = [f"{_CUDA_TYPES[name][1]} const in{i}" for i, name in enumerate(inputs)]
    parameters += [f"{_CUDA_TYPES[name][1]}& out{i}" for i, name in enumerate(outputs)]
    text = f"""\
#include "pointwise.cuh"
struct Group {{
  using Inputs = {_slots(inputs)};
  using Outputs = {_slots(outputs)};
  __device__ __forceinline__ static void apply({", ".join(parameters)}) {{
{body}
  }}
}};
TRT_FUSE_POINTWISE_KERNELS(Group)
"""
    signature = _signature(inputs, input_ranks, outputs)
    return Program(
        Source(text, "group.cu", "contiguous"), (("convention", "pointwise"), *signature)
    )


def kernel_program(
    source: str,
    file: str,
    first_line: int,
    function: str,
    input_types: Sequence[DTypeLike],
    output_types: Sequence[DTypeLike],
    input_ranks: Sequence[int],
    launch: Launch,
    constants: Mapping[str, int | float],
) -> Program:
    """Wraps a user's `source`, which defines `function(Input0, ..., Output0, ...)`.

    The source starts at line `first_line` of `file`, which is what compiler errors will cite.
    """
    inputs, outputs = _names(input_types), _names(output_types)
    if not inputs or not outputs or len(inputs) + len(outputs) > MAX_TENSORS:
        raise InputError(
            f"A kernel needs an input and an output, and {MAX_TENSORS} at most in all."
        )
    _require_ranks(map(len, launch.output_shapes))
    tensors = {
        f"Input{i}": f"{_CUDA_TYPES[name][0]} const, {int(rank)}"
        for i, (name, rank) in enumerate(zip(inputs, input_ranks, strict=True))
    } | {
        f"Output{i}": f"{_CUDA_TYPES[name][0]}, {len(shape)}"
        for i, (name, shape) in enumerate(zip(outputs, launch.output_shapes, strict=True))
    }
    declaration = f"__global__ void {_identifier(function)}({', '.join(tensors)})"
    at_first_line = f"#line {int(first_line)} {json.dumps(file, ensure_ascii=False)}"
    lines = [
        '#include "prelude.cuh"',
        *(f"using {alias} = trt_fuse::Tensor<{of}>;" for alias, of in tensors.items()),
        at_first_line,
        # The user's definition takes this linkage, so its name isn't mangled.
        " ".join([*map(_constant, constants.items()), f'extern "C" {declaration};']),
        at_first_line,
        source,
        "",
    ]
    pairs = [pair for r in launch.requirements for pair in zip(r.left, r.right, strict=True)]
    missing = f"{file}:{first_line}: the source must define `{declaration}`."
    return Program(
        Source("\n".join(lines), "kernel.cu", function, missing),
        (
            ("convention", "tensors"),
            *_signature(inputs, input_ranks, outputs),
            ("function", function),
            ("output_shapes", ";".join(map(_formulas, launch.output_shapes))),
            ("launch", _formulas([launch.blocks, launch.threads, launch.shared_bytes])),
            ("requirements", ";".join(map(_formulas, pairs))),
        ),
    )


def _names(types: Iterable[DTypeLike]) -> list[str]:
    names = [np.dtype(dtype).name for dtype in types]
    if unknown := [name for name in names if name not in _CUDA_TYPES]:
        raise InputError(f"A kernel's tensors are {', '.join(_CUDA_TYPES)}, not {unknown[0]}.")
    return names


def _require_ranks(ranks: Iterable[int]) -> None:
    if any(rank > MAX_RANK for rank in ranks):
        raise InputError(f"TensorRT's tensors have at most {MAX_RANK} axes.")


def _signature(
    inputs: Sequence[str], ranks: Sequence[int], outputs: Sequence[str]
) -> list[tuple[str, str]]:
    _require_ranks(ranks)
    typed = (f"{name}:{int(rank)}" for name, rank in zip(inputs, ranks, strict=True))
    return [("inputs", ",".join(typed)), ("outputs", ",".join(outputs))]


def _slots(names: Sequence[str]) -> str:
    slots = (f"trt_fuse::Slot<{i}, {', '.join(_CUDA_TYPES[name])}>" for i, name in enumerate(names))
    return f"trt_fuse::Slots<{', '.join(slots)}>"


def _formulas(sizes: Iterable[Size]) -> str:
    return ",".join(map(postfix_of, sizes))


def _identifier(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise InputError(f"{name!r} is not a name that CUDA source can use. Choose another.")
    return name


def _constant(item: tuple[str, int | float]) -> str:
    name, value = item
    if isinstance(value, int | np.integer):
        return f"constexpr int64_t {_identifier(name)} = int64_t({int(value) % 2**64}ull);"
    with np.errstate(over="ignore"):
        rounded = float(np.float32(value))
    if math.isfinite(rounded):
        literal = f"{rounded.hex()}f"
    else:
        literal = "NAN" if math.isnan(rounded) else "INFINITY" if rounded > 0 else "-INFINITY"
    return f"constexpr float {_identifier(name)} = {literal};"

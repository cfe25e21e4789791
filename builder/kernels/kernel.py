"""`trt_fuse.Kernel`: the declaration of a user's own CUDA kernel."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from trt_fuse.builder.kernels import shape_check
from trt_fuse.builder.kernels.callbacks import Callback, Callbacks, same_type_and_shape
from trt_fuse.builder.kernels.examples import read_example
from trt_fuse.builder.kernels.onnx_text import FunctionLike, read_function
from trt_fuse.builder.kernels.operands import FLOATS, RANKS, Operands
from trt_fuse.builder.kernels.user_code import LocatedError, Text, caller, read_text
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.fusions import compiled_node
from trt_fuse.graph_passes.ir.dtypes import to_numpy
from trt_fuse.graph_passes.user_ops import formula
from trt_fuse.graph_passes.user_ops.agreement import Mismatch, with_defaults
from trt_fuse.graph_passes.user_ops.formula import Parameters
from trt_fuse.graph_passes.user_ops.fusion import Use, UserOp
from trt_fuse.graph_passes.user_ops.pattern import FunctionPattern
from trt_fuse.plugins.jit.program import MAX_TENSORS, Program, kernel_program

# This list never grows: a kernel takes the name of any later fusion, so that it keeps working.
RESERVED = (
    *("all", "auto", "none", "pointwise", "pointwise_needed"),
    *("transpose_layernorm", "softmax_cross_entropy", "groupnorm", "add_layernorm", "geglu"),
    *("linear_cross_entropy", "softmax", "matmul", "bmm", "transpose"),
)


class Kernel:
    """A CUDA kernel that implements an ONNX function. docs/kernels.md describes the arguments.

    `outputs`, `blocks`, `threads`, `shared_bytes` and `requires` are functions of the op's inputs,
    each of which has a `dtype`, an `ndim`, and a symbolic `shape` and `size`.
    """

    def __init__(
        self,
        name: str,
        *,
        source: str | os.PathLike[str],
        definition: FunctionLike,
        outputs: Callback,
        blocks: Callback | int,
        threads: Callback | int = 256,
        shared_bytes: Callback | int = 0,
        requires: Callback = same_type_and_shape,
        dtypes: Sequence[DTypeLike] | Mapping[str, Sequence[DTypeLike]] = FLOATS,
        ranks: Sequence[int] | Mapping[str, Sequence[int]] = RANKS,
        patterns: list[FunctionLike] | tuple[FunctionLike, ...] = (),
        examples: Iterable[Mapping[str, Any]] = (),
    ) -> None:
        self.name = name
        self.place = place = caller()
        try:
            _check_name(name)
            self._source = read_text(source, place, "source")
            _check_source(self._source)
            self.definition = read_function(definition, place, "definition", _check_definition)
            check = functools.partial(formula.check_pattern, defined=self.definition)
            listed = patterns if isinstance(patterns, list | tuple) else [patterns]
            self._patterns = [read_function(given, place, "pattern", check) for given in listed]
            self._operands = Operands(self.definition.input, dtypes, ranks)
            self.examples = tuple(read_example(given, self.definition) for given in examples)
        except LocatedError:
            raise
        except InputError as error:
            raise LocatedError(str(error), place) from error
        callbacks = requires, outputs, blocks, threads, shared_bytes
        self._callbacks = Callbacks(name, place, *callbacks, len(self.definition.output))
        spellings = [
            FunctionPattern(f, self.definition) for f in (self.definition, *self._patterns)
        ]
        op = UserOp(name, self.definition, spellings, self._operands.check, self._check_site)
        self.fusion = op.fusion()

    def __repr__(self) -> str:
        return f"<Kernel {self.name!r} at {self.place}>"

    def program(
        self,
        node: onnx.NodeProto,
        input_types: Sequence[DTypeLike],
        output_types: Sequence[DTypeLike],
        input_ranks: Sequence[int],
    ) -> Program:
        """Returns the program for a fused node, or refuses one that no longer suits the kernel."""
        types = [np.dtype(dtype) for dtype in input_types]
        try:
            parameters = self._parameters_at(node)
            self._operands.check_types(types, input_ranks)
            launch = self._callbacks.evaluate(types, input_ranks, parameters)
        except Mismatch as mismatch:
            raise InputError(
                f"Node {node.name!r} doesn't suit the kernel {self.name!r} at {self.place}: "
                f"{mismatch.reason}. Expand the model, and fuse it again."
            ) from None
        text, start = self._source.content, self._source.start
        signature = types, output_types, input_ranks
        return kernel_program(
            text, start.file, start.line, self.name, *signature, launch, parameters
        )

    @functools.cached_property
    def fingerprint(self) -> str:
        """Hashes the kernel's text and what its callbacks return, since they may read anything."""
        parts: list[object] = [self.name, self._source.content, self._operands.describe()]
        parts += [f.SerializeToString() for f in (self.definition, *self._patterns)]
        for file in self._callbacks.files:
            with contextlib.suppress(OSError):
                parts.append(Path(file).read_bytes())
        defaults = formula.defaults_of(self.definition)
        for types, ranks in self._operands.sample_signatures():
            with contextlib.suppress(Mismatch, InputError):
                parts.append((ranks, self._callbacks.evaluate(types, ranks, defaults)))
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def _parameters_at(self, node: onnx.NodeProto) -> Parameters:
        defaults = formula.defaults_of(self.definition)
        parameters = with_defaults(compiled_node.attributes_of(node), defaults)
        if not formula.is_instance(compiled_node.definition_of(node), self.definition, parameters):
            raise Mismatch("operand", "it was fused with another definition")
        return parameters

    def _check_site(self, use: Use) -> None:
        inputs, outputs = ([v.shape or () for v in side] for side in (use.inputs, use.outputs))
        types = [to_numpy(value.dtype) for value in use.inputs]
        launch = self._callbacks.evaluate(types, list(map(len, inputs)), use.parameters)
        if reason := shape_check.find_mismatch(launch, inputs, outputs):
            raise Mismatch("shape", reason)


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not _is_identifier(name):
        raise InputError(f"A kernel's name must be that of its CUDA function, unlike {name!r}.")
    if name in RESERVED:
        raise InputError(f"The name {name!r} is taken by --fusions. Rename the kernel.")


def _check_source(source: Text) -> None:
    """Refuses an #include by absolute path, since the cache can't see that file change."""
    for number, line in enumerate(source.content.split("\n"), 1):
        if re.match(r'\s*#\s*include\s*["<]/', line):
            message = "A kernel can't include a file. Put its text in the source."
            raise LocatedError(message, source.place(number))


def _check_definition(function: onnx.FunctionProto) -> None:
    formula.check_definition(function)
    if len(function.input) + len(function.output) > MAX_TENSORS:
        raise formula.InvalidFunction(
            f"it can have at most {MAX_TENSORS} inputs and outputs in all"
        )
    for name in formula.defaults_of(function):
        if not _is_identifier(name):
            raise formula.InvalidFunction(
                f"attribute {name!r} needs a name that CUDA source can use"
            )


def _is_identifier(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) is not None

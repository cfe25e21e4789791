"""`trt_fuse.Kernel`: all that a user says about a kernel of their own."""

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

from trt_fuse.builder.kernels import proof
from trt_fuse.builder.kernels.examples import read_example
from trt_fuse.builder.kernels.onnx_text import FunctionLike, read_function
from trt_fuse.builder.kernels.operands import FLOATS, RANKS, Operands, numpy_type
from trt_fuse.builder.kernels.plan import Plan, Rule, Rules, Unmet, alike
from trt_fuse.builder.kernels.user_code import PlacedError, Text, caller, read_text
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.fusing import CHOICES
from trt_fuse.graph_passes.fusions import compiled_node
from trt_fuse.graph_passes.user_ops import formula
from trt_fuse.graph_passes.user_ops.agreement import Mismatch, with_defaults
from trt_fuse.graph_passes.user_ops.formula import Parameters
from trt_fuse.graph_passes.user_ops.fusion import Use, UserOp
from trt_fuse.graph_passes.user_ops.pattern import FunctionPattern
from trt_fuse.plugins.jit.program import MAX_TENSORS, Program, kernel_program

_RESERVED = (*CHOICES, "all", "auto", "none")


class Kernel:
    """A CUDA kernel that stands for an ONNX function. docs/kernels.md describes the arguments.

    `outputs`, `blocks`, `threads`, `shared_bytes` and `requires` are functions of the op's inputs,
    each of which has a `dtype`, an `ndim`, and a symbolic `shape` and `size`.
    """

    def __init__(
        self,
        name: str,
        *,
        source: str | os.PathLike[str],
        definition: FunctionLike,
        outputs: Rule,
        blocks: Rule | int,
        threads: Rule | int = 256,
        shared_bytes: Rule | int = 0,
        requires: Rule = alike,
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
        except PlacedError:
            raise
        except InputError as error:
            raise PlacedError(str(error), place) from error
        self._rules = Rules(name, place, requires, outputs, blocks, threads, shared_bytes)
        spellings = [
            FunctionPattern(f, self.definition) for f in (self.definition, *self._patterns)
        ]
        op = UserOp(name, self.definition, spellings, self._operands.admit, self._admit)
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
        """For a node of its fusion, which an older version of the kernel may have made."""
        types = [np.dtype(dtype) for dtype in input_types]
        try:
            parameters = self._parameters_at(node)
            self._operands.admit_types(types, input_ranks)
            plan = self._plan(types, input_ranks, parameters)
        except Mismatch as mismatch:
            raise InputError(
                f"Node {node.name!r} doesn't suit the kernel {self.name!r} at {self.place}: "
                f"{mismatch.reason}. Expand the model, and fuse it again."
            ) from None
        pairs = [pair for r in plan.requirements for pair in zip(r.left, r.right, strict=True)]
        return kernel_program(
            self._source.content,
            self._source.start.file,
            self._source.start.line,
            self.name,
            types,
            output_types,
            input_ranks,
            plan.output_shapes,
            plan.blocks,
            plan.threads,
            plan.shared_bytes,
            parameters,
            pairs,
        )

    @functools.cached_property
    def fingerprint(self) -> str:
        """Its Python may read anything, so its answers count as well as its text."""
        parts: list[object] = [self.name, self._source.content, self._operands.describe()]
        parts += [f.SerializeToString() for f in (self.definition, *self._patterns)]
        for file in self._rules.files:
            with contextlib.suppress(OSError):
                parts.append(Path(file).read_bytes())
        for types, ranks in self._operands.probes():
            with contextlib.suppress(Mismatch, InputError):
                parts.append(
                    (ranks, self._plan(types, ranks, formula.defaults_of(self.definition)))
                )
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def _parameters_at(self, node: onnx.NodeProto) -> Parameters:
        defaults = formula.defaults_of(self.definition)
        parameters = with_defaults(compiled_node.attributes_of(node), defaults)
        if not formula.is_instance(compiled_node.definition_of(node), self.definition, parameters):
            raise Mismatch("operand", "it was fused with another definition")
        return parameters

    def _plan(
        self, types: Sequence[np.dtype[Any]], ranks: Sequence[int], parameters: Parameters
    ) -> Plan:
        try:
            return self._rules.plan(types, ranks, parameters, len(self.definition.output))
        except Unmet as unmet:
            given = ", ".join(f"{t} of rank {n}" for t, n in zip(types, ranks, strict=True))
            raise Mismatch("operand", f"the kernel needs {unmet.need}, and gets {given}") from None

    def _admit(self, use: Use) -> None:
        inputs, outputs = ([v.shape or () for v in side] for side in (use.inputs, use.outputs))
        types = [numpy_type(value) for value in use.inputs]
        plan = self._plan(types, list(map(len, inputs)), use.parameters)
        if reason := proof.objection(plan, inputs, outputs):
            raise Mismatch("shape", reason)


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not _is_identifier(name):
        raise InputError(f"A kernel's name must be that of its CUDA function, unlike {name!r}.")
    if name in _RESERVED:
        raise InputError(f"The name {name!r} is taken by --fusions. Rename the kernel.")


def _check_source(source: Text) -> None:
    """NVRTC finds no file but by an absolute path, and the cache wouldn't see that one change."""
    for number, line in enumerate(source.content.split("\n"), 1):
        if re.match(r'\s*#\s*include\s*["<]/', line):
            message = "A kernel can't include a file. Put its text in the source."
            raise PlacedError(message, source.place(number))


def _check_definition(function: onnx.FunctionProto) -> None:
    formula.check_definition(function)
    if len(function.input) + len(function.output) > MAX_TENSORS:
        raise formula.Flaw(f"it can have at most {MAX_TENSORS} inputs and outputs in all")
    for name in formula.defaults_of(function):
        if not _is_identifier(name):
            raise formula.Flaw(f"attribute {name!r} needs a name that CUDA source can use")


def _is_identifier(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) is not None

"""Operators of the CompiledKernel plugin: a user's own kernel, or a function of elementwise ops."""

import dataclasses
import functools
import keyword
import re
from collections.abc import Sequence
from typing import Any, ClassVar, cast

import onnx
import onnx.parser
import torch

from trt_fuse.builder.kernels.compile import compile_programs
from trt_fuse.builder.kernels.kernel import RESERVED, Kernel
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.ir import definition, dtypes
from trt_fuse.graph_passes.ir.graph import Fault, Value
from trt_fuse.graph_passes.pointwise.programs import function_program, read_function
from trt_fuse.graph_passes.user_ops.formula import call_of, defaults_of
from trt_fuse.plugins.host import Attributes
from trt_fuse.plugins.jit import extent
from trt_fuse.plugins.jit.program import Program
from trt_fuse.plugins.library import COMPILED_OP
from trt_fuse.plugins.spec import Array
from trt_fuse.torch.call import FLOATS, INDICES, NUMPY_TYPES, Call, Shape, TensorType
from trt_fuse.torch.registration import is_built_in, register_for_user

_TORCH_TYPES = {dtype.name: torch_type for torch_type, dtype in NUMPY_TYPES.items()}
_MAX_VARIANTS = 256
_RESERVED_NAMES = ("name", "tensor_names", "fusion", "function", "kernel", "sources", "self")
_ARITHMETIC = extent.OPERATORS | {
    "ceil_div": lambda value, divisor: (value + divisor - 1) // divisor,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


def make_operator(source: Kernel | str, name: str | None = None) -> Any:
    """Registers and returns `torch.ops.trt_fuse.NAME`, which takes inputs and then attributes.

    `source` is a Kernel, whose name is the default, or elementwise ops in ONNX's text form, such as
    "(x, bias) => (y) { y = Add(x, bias) }". The code is compiled on first use, and cached.
    """
    declared: dict[str, Any]
    base: type[_CompiledCall]
    if isinstance(source, Kernel):
        name, function, base = name or source.name, source.definition, _KernelCall
        declared = {"fusion": source.name, "kernel": source}
    else:
        function, base = _read_pointwise(source), _PointwiseCall
        declared = {"fusion": "pointwise", "sources": _sources_of_outputs(function)}
    if not name or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise InputError(f"The operator needs a name of letters and digits, unlike {name!r}.")
    if hasattr(torch.ops.trt_fuse, name) and (name in RESERVED or not is_built_in(name)):
        raise InputError(f"torch.ops.trt_fuse.{name} exists already. Pass another name.")

    fields: list[Any] = [(_argument_name(given), torch.Tensor) for given in function.input]
    fields += [(_argument_name(key), type(n), n) for key, n in defaults_of(function).items()]
    declared |= {"name": name, "function": function, "output_count": len(function.output)}
    return register_for_user(
        dataclasses.make_dataclass(name, fields, bases=(base,), namespace=declared)
    )


@dataclasses.dataclass(frozen=True)
class _Variant:
    """Everything that the compiled code depends on, and so the key of its cache."""

    declared: type["_CompiledCall"]
    parameters: tuple[int | float, ...]
    types: tuple[torch.dtype, ...]
    ranks: tuple[int, ...]


class _CompiledCall(Call):
    plugin = COMPILED_OP
    fusion: ClassVar[str]
    function: ClassVar[onnx.FunctionProto]

    @classmethod
    def program(cls, variant: _Variant) -> Program:
        raise NotImplementedError

    def check(self) -> None:
        for name in self.tensor_names:
            self.require_tensor(name, (*FLOATS, *INDICES), 0)

    def attributes(self) -> Attributes:
        closed = _closed(type(self), self._parameters())
        return {"fusion": self.fusion, "definition": definition.encode(closed)}

    def plugin_fields(self) -> Attributes:
        return _compiled(self._variant(), getattr(self, self.tensor_names[0]).device)

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        from onnx.reference import ReferenceEvaluator

        evaluator = ReferenceEvaluator(_closed(type(self), self._parameters()))
        feed = dict(zip(self.function.input, inputs, strict=True))
        return cast(list[Array], evaluator.run(None, feed, {}))

    def _parameters(self) -> tuple[int | float, ...]:
        fields = dataclasses.fields(self)[len(self.tensor_names) :]
        return tuple(getattr(self, field.name) for field in fields)

    def _variant(self) -> _Variant:
        types, ranks = zip(*((x.dtype, len(x.shape)) for x in self.tensors().values()), strict=True)
        return _Variant(type(self), self._parameters(), types, ranks)

    def _typed(self, shapes: Sequence[Shape]) -> list[TensorType]:
        names = _fields(self._variant())["outputs"].split(",")
        return [TensorType(s, _TORCH_TYPES[name]) for s, name in zip(shapes, names, strict=True)]


class _PointwiseCall(_CompiledCall):
    sources: ClassVar[list[set[int]]]  # for each output, the inputs that it depends on

    @classmethod
    def program(cls, variant: _Variant) -> Program:
        types = [NUMPY_TYPES[dtype] for dtype in variant.types]
        return function_program(_closed(cls, variant.parameters), types, variant.ranks)

    def check(self) -> None:
        super().check()
        shapes = [x.shape for x in self.tensors().values()]
        whole = _broadcast(shapes)
        for shape in shapes:
            for size, wanted in zip(shape[::-1], whole[::-1], strict=False):
                self.require(size == 1 or size == wanted, "inputs that broadcast")
        for sources in self.sources:
            own = _broadcast([shapes[index] for index in sources])
            self.require(own == whole, "each output to have the shape that all inputs broadcast to")

    def results(self) -> list[TensorType]:
        shape = _broadcast([x.shape for x in self.tensors().values()])
        return self._typed([shape] * self.output_count)


class _KernelCall(_CompiledCall):
    kernel: ClassVar[Kernel]

    @classmethod
    def program(cls, variant: _Variant) -> Program:
        closed = _closed(cls, variant.parameters)
        types = [NUMPY_TYPES[dtype] for dtype in variant.types]
        arguments = [
            Value("", onnx.helper.np_dtype_to_tensor_dtype(dtype), ("n",) * rank)
            for dtype, rank in zip(types, variant.ranks, strict=True)
        ]
        try:
            results = definition.typed(closed, arguments).results
        except Fault as fault:
            raise InputError(f"trt_fuse.{cls.name} can't take these inputs: {fault}.") from fault
        node = onnx.helper.make_node(
            cls.plugin, [], [], cls.name, definition=definition.encode(closed)
        )
        outputs = [dtypes.to_numpy(value.dtype) for value in results]
        return cls.kernel.program(node, types, outputs, variant.ranks)

    def check(self) -> None:
        super().check()
        for left, right in filter(None, self._sizes("requirements")):
            self.require(
                left == right, f"the shapes that its kernel at {self.kernel.place} requires"
            )

    def results(self) -> list[TensorType]:
        return self._typed(self._sizes("output_shapes"))

    def _sizes(self, field: str) -> list[list[int]]:
        """Evaluates a field of the plugin that holds lists of formulas."""
        shapes = [x.shape for x in self.tensors().values()]
        return [
            [extent.evaluate(formula, shapes, _apply) for formula in formulas.split(",") if formula]
            for formulas in _fields(self._variant())[field].split(";")
        ]


def _read_pointwise(text: str) -> onnx.FunctionProto:
    if not isinstance(text, str):
        raise InputError(
            f"An operator is made of a Kernel or ONNX text, not a {type(text).__name__}."
        )
    try:
        return read_function(text)
    except onnx.parser.ParseError as error:
        raise InputError(
            f'The text is not a function such as "(x, b) => (y) {{ y = Add(x, b) }}": {error}'
        ) from error


def _argument_name(name: str) -> str:
    is_taken = keyword.iskeyword(name) or name in {*dir(_KernelCall), *_RESERVED_NAMES}
    return f"{name}_" if is_taken else name


def _closed(declared: type[_CompiledCall], values: Sequence[int | float]) -> onnx.FunctionProto:
    """Binds the definition's attributes to these values, as a fused model's node holds it."""
    function = declared.function
    call = call_of(function, dict(zip(defaults_of(function), values, strict=True)))
    closed = definition.bound(function, call)
    closed.attribute_proto.extend(call.attribute)
    return closed


@functools.lru_cache(_MAX_VARIANTS)
def _fields(variant: _Variant) -> dict[str, str]:
    """Returns the plugin's fields except the code, which a fake kernel doesn't need."""
    return dict(variant.declared.program(variant).fields)


@functools.lru_cache(_MAX_VARIANTS)
def _compiled(variant: _Variant, device: torch.device) -> dict[str, str]:
    """Compiles the variant for the current GPU, which must be `device`."""
    return compile_programs([variant.declared.program(variant)])[0]


def _sources_of_outputs(function: onnx.FunctionProto) -> list[set[int]]:
    sources = {name: {index} for index, name in enumerate(function.input)}
    for node in function.node:
        read = node.input[:1] if node.op_type == "CastLike" else node.input
        indices = {index for name in read for index in sources.get(name, ())}
        sources |= dict.fromkeys(node.output, indices)
    return [sources.get(name, set()) for name in function.output]


def _broadcast(shapes: Sequence[Shape]) -> list[int]:
    """Broadcasts the shapes: each axis takes the first size that isn't 1."""
    rank = max(map(len, shapes), default=0)
    return [
        next((s[axis] for s in shapes if len(s) >= -axis and s[axis] != 1), 1)
        for axis in range(-rank, 0)
    ]


def _apply(word: str, left: int, right: int) -> int:
    return _ARITHMETIC[word](left, right)

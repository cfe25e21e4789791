"""Writes a group as C++. Only its numbers reach the source: all other text is from our tables."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.pointwise import formulas
from trt_fuse.graph_passes.pointwise.sensitivity import may_be_cheap
from trt_fuse.graph_passes.pointwise.structure import ABSENT, Step, Structure

_ROUNDED_BY = {dtypes.FP16: "trt_fuse::Half", dtypes.BF16: "trt_fuse::BFloat16"}
_VARIADIC = {"Max": "Max", "Mean": "Add", "Min": "Min", "Sum": "Add"}
_FP32 = np.finfo(np.float32)


def lower(structure: Structure) -> str:
    """Returns the statements that read in0, in1... and assign out0, out1... for one element."""
    body = _Body(structure)
    statements = [*body.statements, *(f"out{i} = v{n};" for i, n in enumerate(structure.outputs))]
    return "\n".join([*_helpers_for(" ".join(statements)), *statements])


class _Body:
    """The statements of a kernel, in which step n is the variable `vn`."""

    def __init__(self, structure: Structure) -> None:
        self._steps = structure.steps
        self._read = {operand for step in structure.steps for operand in step.operands}
        self._is_cheap = may_be_cheap(structure)
        self.statements: list[str] = []
        for index, step in enumerate(structure.steps):
            self._define(f"v{index}", step.dtype, self._expression(index, step))

    def _define(self, name: str, dtype: int, expression: str) -> str:
        self.statements.append(f"{_type(dtype)} const {name} = {expression};")
        return name

    def _expression(self, index: int, step: Step) -> str:
        names = [f"v{operand}" for operand in step.operands]
        match step.op:
            case "Input":
                return f"in{int(step.attribute('index'))}"
            case "Constant":
                return _literal(step.attribute("value"), step.dtype)
            case "Cast":
                source = self._steps[step.operands[0]].dtype
                # What is only stored is rounded then.
                is_stored = step.dtype in _ROUNDED_BY and index not in self._read
                return _cast(names[0], source, dtypes.FP32 if is_stored else step.dtype)
            case "BitCast":
                return _bit_cast(names[0], self._steps[step.operands[0]].dtype, step.dtype)
            case "Clip":
                return self._clip(index, step)
            case "Pow":
                return self._power(step, *names)
            case "Div" if self._is_cheap[index] and (inverse := self._inverse(step.operands[1])):
                return f"{names[0]} * {inverse}"
            case op if op in _VARIADIC:
                return self._fold(index, step, names)
        return _formula(step, names, self._is_cheap[index])

    def _fold(self, index: int, step: Step, names: Sequence[str]) -> str:
        pair, total = Step(_VARIADIC[step.op], step.dtype), names[0]
        for count, name in enumerate(names[1:]):
            total = self._define(f"v{index}_{count}", step.dtype, _formula(pair, [total, name]))
        return f"{total} / {len(names)}.0f" if step.op == "Mean" else total

    def _clip(self, index: int, step: Step) -> str:
        """Writes a Clip. An omitted bound is the type's limit, so an infinity becomes finite."""
        value, *bounds = (*step.operands, ABSENT, ABSENT)[:3]
        limits: Any = (
            _FP32 if step.dtype in dtypes.FLOATS else np.iinfo(dtypes.to_numpy(step.dtype))
        )
        low, high = (
            _literal(limit, step.dtype) if bound == ABSENT else f"v{bound}"
            for bound, limit in zip(bounds, (limits.min, limits.max), strict=True)
        )
        raised = self._define(f"v{index}_0", step.dtype, f"v{value} < {low} ? {low} : v{value}")
        return f"{raised} > {high} ? {high} : {raised}"

    def _power(self, step: Step, a: str, b: str) -> str:
        exponent = self._steps[step.operands[1]]
        is_whole = exponent.dtype in dtypes.INTEGERS
        if step.dtype in dtypes.INTEGERS:
            power = f"truncated(snapped(pow(double({a}), double({b}))))"
            return f"{_type(step.dtype)}({f'whole_power({a}, {b})' if is_whole else power})"
        if exponent.op == "Constant" and float(exponent.attribute("value")) in formulas.POWERS:
            return formulas.POWERS[float(exponent.attribute("value"))].format(a=a)
        return f"signed_power({a}, {b})" if is_whole else _formula(step, [a, b])

    def _inverse(self, index: int) -> str | None:
        """Returns the reciprocal of a float constant, unless it leaves FP32's normal range."""
        step = self._steps[index]
        if step.op != "Constant" or step.dtype not in dtypes.FLOATS:
            return None
        divisor = float(step.attribute("value"))
        is_normal = float(_FP32.tiny) <= abs(divisor) <= 1 / float(_FP32.tiny)
        return _literal(1 / divisor, dtypes.FP32) if is_normal else None


def _formula(step: Step, operands: Sequence[str], is_cheap: bool = False) -> str:
    numbers = [name for name, value in step.attributes if isinstance(value, bytes)]
    choices = [str(value) for name, value in step.attributes if name not in numbers]
    tables: list[Mapping[str, str]] = [formulas.CHEAP] * (is_cheap and step.dtype in dtypes.FLOATS)
    tables += [
        formulas.ANY_TYPE,
        formulas.INTEGER if step.dtype in dtypes.INTEGERS else formulas.FLOAT,
    ]
    key = " ".join([step.op, *choices])
    bits = 8 * dtypes.to_numpy(step.dtype).itemsize
    return next(table[key] for table in tables if key in table).format(
        T=_type(step.dtype),
        U=f"uint{max(bits, 32)}_t",
        bits=bits,
        **dict(zip("abc", operands, strict=False)),
        **{name: _literal(step.attribute(name), dtypes.FP32) for name in numbers},
    )


def _cast(name: str, source: int, target: int) -> str:
    if target in _ROUNDED_BY:
        return f"float({_ROUNDED_BY[target]}(float({name})))"
    if target == dtypes.BOOL:
        return f"{name} != 0"
    if source in dtypes.FLOATS and target in dtypes.INTEGERS:
        # ONNX leaves a value out of range open. These saturate, then wrap if they must.
        widest = {"int64_t": "ll", "uint32_t": "ll", "uint64_t": "ull"}.get(_type(target), "int")
        name = f"{name} != {name} ? 0 : __float2{widest}_rz({name})"
    return f"{_type(target)}({name})"


def _bit_cast(name: str, source: int, target: int) -> str:
    bits = f"__float_as_uint({name})" if source == dtypes.FP32 else name
    return f"__uint_as_float({bits})" if target == dtypes.FP32 else f"{_type(target)}({bits})"


def _type(dtype: int) -> str:
    if dtype in dtypes.FLOATS:
        return "float"
    return "bool" if dtype == dtypes.BOOL else f"{dtypes.to_numpy(dtype).name}_t"


def _literal(number: Any, dtype: int) -> str:
    if dtype in dtypes.FLOATS:
        return f"__uint_as_float({int(np.float32(number).view(np.uint32)):#010x}u)"
    return f"{_type(dtype)}({int(number) % 2**64:#x}ull)"


def _helpers_for(text: str) -> Iterator[str]:
    def calls(source: str) -> set[str]:
        return set(re.findall(r"(\w+)\(", source))

    needed = calls(text)
    for name, source in reversed(formulas.HELPERS.items()):
        needed |= calls(source) if name in needed else set()
    for name, source in formulas.HELPERS.items():
        if name in needed:
            yield f"auto const {name} = [=]{source};"

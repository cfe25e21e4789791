"""The base classes that declare an operator: its kernel, fake kernel and ONNX node follow."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, dataclass_transform

import ml_dtypes
import numpy as np
import torch

from trt_fuse.errors import InputError
from trt_fuse.plugins.host import Attributes
from trt_fuse.plugins.spec import MAX_RANK, Array, OpSpec

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INDICES = (torch.int32, torch.int64)
NUMPY_TYPES: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype(np.float32),
    torch.float16: np.dtype(np.float16),
    torch.bfloat16: np.dtype(ml_dtypes.bfloat16),
    torch.int32: np.dtype(np.int32),
    torch.int64: np.dtype(np.int64),
}

Shape = Sequence[int]  # symbolic under torch.compile


class TensorType(NamedTuple):
    shape: Shape
    dtype: torch.dtype


@dataclasses.dataclass
class Call:
    """One call of an operator. A subclass's fields are the operator's arguments.

    An exporter puts its own values in the place of its tensors, so `attributes` may only ask
    whether they are None, and `results` for `shape` and `dtype`.
    """

    name: ClassVar[str]
    plugin: ClassVar[str]
    output_count: ClassVar[int] = 1
    tensor_names: ClassVar[tuple[str, ...]]  # set on registration

    def check(self) -> None:
        """Raises InputError unless the plugin takes these arguments."""
        raise NotImplementedError

    def attributes(self) -> Attributes:
        """Returns the attributes of the call's ONNX node."""
        raise NotImplementedError

    def results(self) -> list[TensorType]:
        raise NotImplementedError

    def plugin_fields(self) -> Attributes:
        return self.attributes()

    def reads_hwc8(self) -> bool:
        """Whether the plugin reads the first tensor in place, in kHWC8 (channels_last)."""
        return False

    def writes_hwc8(self) -> bool:
        return False

    def has_scalar_loss(self) -> bool:
        """Whether the first result has no axes, where the plugin's has the shape (1)."""
        return False

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        """Computes the results on the CPU, without the plugin."""
        raise NotImplementedError

    def tensors(self) -> dict[str, Any]:
        given = ((name, getattr(self, name)) for name in self.tensor_names)
        return {name: tensor for name, tensor in given if tensor is not None}

    def plugin_inputs(self, to_int32: Callable[[Any], Any]) -> list[Any]:
        """Returns the plugin's inputs. `to_int32` casts a tensor, or an exporter's value."""
        return list(self.tensors().values())

    def require(self, condition: bool, need: str) -> None:
        if condition is True:
            return
        if condition is False:
            raise InputError(self._refusal(need))
        # A symbolic condition becomes a guard, or an assertion if it depends on data.
        torch._check_with(InputError, condition, lambda: self._refusal(need))

    def require_tensor(self, name: str, dtypes: Sequence[torch.dtype], min_rank: int) -> None:
        self._require_type(name, dtypes)
        ranks = range(min_rank, MAX_RANK + 1)
        self.require(
            getattr(self, name).ndim in ranks, f"{name} with {ranks[0]} to {MAX_RANK} axes"
        )

    def require_operand(
        self, name: str, dtypes: Sequence[torch.dtype], shape: Shape, shape_in_words: str
    ) -> None:
        """Requires the tensor `name` to have this shape and one of these types, or to be None."""
        if (tensor := getattr(self, name)) is None:
            return
        self._require_type(name, dtypes)
        need = f"{name} of {shape_in_words}"
        self.require(tensor.ndim == len(shape), need)
        for size, wanted in zip(tensor.shape, shape, strict=True):
            self.require(size == wanted, need)

    def require_axis(self, axis: int, rank: int) -> None:
        self.require(-rank <= axis < rank, f"an axis from {-rank} to {rank - 1}, not {axis}")

    def _require_type(self, name: str, dtypes: Sequence[torch.dtype]) -> None:
        if getattr(self, name).dtype not in dtypes:
            self.require(False, f"{name} in {' or '.join(map(_type_name, dict.fromkeys(dtypes)))}")

    def _refusal(self, need: str) -> str:
        given = (
            f"{name}: {_type_name(tensor.dtype)} {list(tensor.shape)}"
            for name, tensor in self.tensors().items()
        )
        return f"trt_fuse.{self.name} needs {need}. It got {', '.join(given)}."


@dataclass_transform()
class OpCall(Call):
    """A call of one of the library's ops. Its name, plugin and limits come from `spec`.

    A subclass is a dataclass, with a field or a property for each of the spec's attributes. It
    needs none for `with_NAME`, which says that the tensor NAME is given, or for `output_NAME`,
    which asks for a second output.
    """

    spec: ClassVar[OpSpec]
    dtypes: ClassVar[Sequence[torch.dtype]] = FLOATS  # of the first tensor

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls)
        if "spec" in vars(cls):
            cls.name, cls.plugin = cls.spec.name, cls.spec.plugin

    def check(self) -> None:
        self.require_tensor(self.tensor_names[0], self.dtypes, self.spec.min_rank)
        for name, value in self.attributes().items():
            attribute = self.spec.attributes[name]
            if not attribute.accepts(value):
                self.require(False, f"{name} to be {attribute.requirement}, not {value!r}")
        self.check_operands()

    def check_operands(self) -> None:
        """Checks what the spec doesn't cover: the other tensors, and how the shapes agree."""
        raise NotImplementedError

    def attributes(self) -> Attributes:
        attributes = self.spec.attributes.items()
        return {name: type(a.default)(self._attribute(name)) for name, a in attributes}

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        return self.spec.evaluate(self.attributes(), inputs)

    def _attribute(self, name: str) -> Any:
        kind, _, subject = name.partition("_")
        if hasattr(self, name) or kind not in ("with", "output"):
            return getattr(self, name)
        return getattr(self, subject) is not None if kind == "with" else self.output_count == 2


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

"""Where each layer's factors lie in the packed inputs. A cached build reads this: no onnx here.

An input is a matrix with one column for each rank. A layer has its rows next to each other, A
transposed and then B, so each factor is one contiguous slice, and LoRAs are mixed side by side.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trt_fuse.errors import InputError

_MAX_BYTES = 2**31 - 1  # TensorRT indexes a tensor with 32 bits


@dataclass(frozen=True)
class PackedInput:
    name: str
    dtype: str  # as NumPy names it
    rows: int


@dataclass(frozen=True)
class Layer:
    """A linear layer with a branch. Its factors start at row `offset` of `input`."""

    name: str
    in_features: int
    out_features: int
    input: str
    offset: int

    @property
    def a_rows(self) -> slice:
        return slice(self.offset, self.offset + self.in_features)

    @property
    def b_rows(self) -> slice:
        return slice(self.a_rows.stop, self.a_rows.stop + self.out_features)


@dataclass(frozen=True)
class Layout:
    """Every input has the same number of columns, from 1 to `max_rank`."""

    max_rank: int
    inputs: tuple[PackedInput, ...]
    layers: tuple[Layer, ...]

    def shapes(self, rank: int) -> dict[str, tuple[int, ...]]:
        return {packed.name: (packed.rows, rank) for packed in self.inputs}


def lay_out(layers: Iterable[tuple[str, int, int, str]], max_rank: int) -> Layout:
    """Places each (name, in features, out features, type) in as few inputs as will hold them."""
    inputs: list[PackedInput] = []
    filling: dict[str, int] = {}  # by type, the index of its latest input
    placed = []
    for name, in_features, out_features, dtype in layers:
        rows = in_features + out_features
        capacity = _MAX_BYTES // (max_rank * (4 if dtype == "float32" else 2))
        if rows > capacity:
            raise InputError(
                f"At --lora-rank {max_rank}, the factors of {name!r} are too large for one "
                "TensorRT tensor. Pass a lower rank."
            )
        if dtype not in filling or inputs[filling[dtype]].rows + rows > capacity:
            filling[dtype] = len(inputs)
            inputs.append(PackedInput(f"lora_factors_{len(inputs)}", dtype, 0))
        packed = inputs[filling[dtype]]
        placed.append(Layer(name, in_features, out_features, packed.name, packed.rows))
        inputs[filling[dtype]] = PackedInput(packed.name, dtype, packed.rows + rows)
    return Layout(max_rank, tuple(inputs), tuple(placed))


def spell_names(names: Sequence[str], shown: int = 3) -> str:
    """Lists the first few of what may be hundreds of layers."""
    more = f" and {len(names) - shown} more" * (len(names) > shown)
    return ", ".join(names[:shown]) + more

"""Records ops into an ONNX graph, named as PyTorch's TorchScript exporter names them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import DTypeLike

_OPSET = 17
_IR_VERSION = 8

Tensor: TypeAlias = gs.Tensor
# A length: a number, or a scalar tensor where it is known only at run time.
Size: TypeAlias = int | Tensor
# What `Tensor.shape` holds: a number where the length is fixed, else a name or None.
Shape: TypeAlias = Sequence[int | str | None]


class Tracer:
    """Names nodes and weights after the scopes that they are made in, and tracks shapes."""

    def __init__(self, name: str, seed: int) -> None:
        self._graph = gs.Graph(name=name, opset=_OPSET, producer_name="trt-fuse")
        self._random = np.random.default_rng(seed)
        self._scopes: list[str] = []
        self._name_uses: Counter[str] = Counter()

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        self._scopes.append(name)
        yield
        self._scopes.pop()

    def input(self, name: str, dtype: DTypeLike, shape: Shape) -> Tensor:
        self._graph.inputs.append(gs.Variable(name, np.dtype(dtype), list(shape)))
        return self._graph.inputs[-1]

    def output(self, name: str, tensor: Tensor, shape: Shape) -> None:
        tensor.name, tensor.dtype, tensor.shape = name, np.dtype(np.float32), list(shape)
        self._graph.outputs.append(tensor)

    def weight(self, name: str, shape: Sequence[int], spread: float, mean: float = 0) -> Tensor:
        values = self._random.normal(mean, spread, shape).astype(np.float32)
        return gs.Constant(".".join([*self._scopes, name]), values)

    def op(self, op: str, *inputs: Any, shape: Shape | None = None, **attributes: Any) -> Tensor:
        """Adds a node. Its result has the first input's shape, unless `shape` is given.

        An input is a tensor, None for one left out, or numbers: ints are INT64, floats FP32.
        """
        tensors = [self._as_tensor(value) for value in inputs]
        name = "/".join(["", *self._scopes, op])
        repeats = self._name_uses[name]
        self._name_uses[name] += 1
        name += f"_{repeats}" if repeats else ""
        result = gs.Variable(f"{name}_output_0", shape=tensors[0].shape if shape is None else shape)
        self._graph.nodes.append(gs.Node(op, name, attributes, tensors, [result]))
        return result

    def size(self, x: Tensor, axis: int) -> Size:
        if isinstance(x.shape[axis], int):
            return x.shape[axis]
        return self.op("Gather", self.op("Shape", x, shape=[len(x.shape)]), axis, shape=[], axis=0)

    def product(self, a: Size, b: Size) -> Size:
        return a * b if isinstance(a, int) and isinstance(b, int) else self.op("Mul", a, b)

    def vector(self, sizes: Sequence[Size]) -> Tensor:
        if all(isinstance(size, int) for size in sizes):
            return self._as_tensor(sizes)
        parts = [
            [size] if isinstance(size, int) else self.op("Unsqueeze", size, [0], shape=[1])
            for size in sizes
        ]
        return self.op("Concat", *parts, shape=[len(sizes)], axis=0)

    def reshape(self, x: Tensor, sizes: Sequence[Size]) -> Tensor:
        return self.op("Reshape", x, self.vector(sizes), shape=known_lengths(sizes))

    def transpose(self, x: Tensor, *perm: int) -> Tensor:
        return self.op("Transpose", x, shape=[x.shape[axis] for axis in perm], perm=list(perm))

    def export(self) -> onnx.ModelProto:
        for tensor in self._graph.cleanup().tensors().values():
            if tensor.dtype is None:  # like the exporter, declare only the inputs and outputs
                tensor.shape = None
        model: onnx.ModelProto = gs.export_onnx(self._graph, ir_version=_IR_VERSION)
        return model

    def _as_tensor(self, value: Any) -> Tensor:
        if value is None:
            return gs.Variable.empty()
        if isinstance(value, gs.Tensor):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return self.op("Constant", shape=array.shape, value=gs.Constant("", array))


def known_lengths(sizes: Sequence[Size]) -> Shape:
    return [size if isinstance(size, int) and size > 0 else None for size in sizes]

"""Seeded small FP32 networks that mix layers with masks, counts, comparisons and odd scales."""

import numpy as np
import onnx

from support.builder_models import parse

WIDTH = 8
COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")


class RandomNetwork:
    """`model` maps `x`, of one row a token, to `y`. `feed` holds inputs for it."""

    def __init__(self, seed):
        self._rng = rng = np.random.default_rng(seed)
        self._tokens = tokens = self._pick(48, 400, 2300)  # BF16 counts to 256, FP16 to 2,048
        self._lines, self._constants = [], {}
        self.position_masks = []  # tensors that no rounding has an excuse to change
        self.choices = []  # booleans and whole numbers that a near tie may change
        self.feed = {
            "x": rng.standard_normal((tokens, WIDTH), np.float32),
            "valid": rng.random((tokens, 1)) < 0.97,
        }
        blocks = [self._layer, self._norm, self._rescale, self._offset, self._window]
        blocks += [self._router, self._threshold, self._quantize, self._running_count]
        hidden = "x"
        for _ in range(rng.integers(1, 4)):
            hidden = self._pick(*blocks)(hidden)
        hidden = self._layer(hidden)
        scaled = self._op("Mul", self._linear(hidden), self._pick(0.01, 1.0, 640.0))
        self._lines.append(f"y = Concat<axis=1>({hidden}, {scaled})")
        inputs = f"float[{tokens},{WIDTH}] x, bool[{tokens},1] valid"
        graph = f"({inputs}) => (float[{tokens},{2 * WIDTH}] y) {{ {' '.join(self._lines)} }}"
        self.model = parse(graph, 18, **self._constants)

    def __str__(self):
        return onnx.printer.to_text(self.model.graph)

    def _pick(self, *options):
        return options[self._rng.integers(len(options))]

    def _op(self, op, *inputs):
        """Adds a node. An input is a tensor's name, or the value of a constant."""
        names = []
        for value in inputs:
            if not isinstance(value, str):
                array, value = np.asarray(value), f"c{len(self._constants)}"
                is_float = array.dtype.kind == "f"
                self._constants[value] = array.astype(np.float32) if is_float else array
            names.append(value)
        result = f"t{len(self._lines)}"
        self._lines.append(f"{result} = {op}({', '.join(names)})")
        return result

    def _choice(self, op, *inputs):
        self.choices.append(self._op(op, *inputs))
        return self.choices[-1]

    def _linear(self, hidden, scale=1.0):
        weights = self._rng.standard_normal((WIDTH, WIDTH)) * scale / WIDTH**0.5
        return self._op("MatMul", hidden, weights)

    def _layer(self, hidden):
        return self._op("Add", hidden, self._op(self._pick("Tanh", "Relu"), self._linear(hidden)))

    def _norm(self, hidden):
        variance = self._op("ReduceMean", self._op("Mul", hidden, hidden), [1])
        deviation = self._op("Sqrt", self._op("Add", variance, self._pick(1e-12, 1e-5)))
        return self._op("Div", hidden, deviation)

    def _rescale(self, hidden):
        scale = self._pick(1e-7, 1e-3, 300.0, 1e5)
        return self._op("Div", self._linear(self._op("Mul", hidden, scale)), scale)

    def _offset(self, hidden):
        """Large offsets cancel badly, so these are the conversions that should fail."""
        offset = self._pick(0.5, 2.0, 30.0, 4000.0)
        return self._op("Sub", self._op("Add", self._linear(hidden), offset), offset)

    def _window(self, hidden):
        """Adds a faint branch to the tokens on one side of a position."""
        kind = self._pick("range", "table", "sum")
        if kind == "range":
            positions = self._op("Unsqueeze", self._op("Range", 0.0, 1.0 * self._tokens, 1.0), [1])
        elif kind == "table":
            positions = np.arange(self._tokens, dtype=np.float32)[:, None]
        else:
            positions = self._op("CumSum", self._op("Cast<to=1>", "valid"), 0)
        gap = self._op("Sub", positions, float(int(self._tokens * self._rng.uniform(0.9, 0.96))))
        mask = self._op(self._pick(*COMPARISONS), gap, 0.0)
        self.position_masks.append(mask)
        branch = self._op("Mul", self._linear(hidden, 0.02), self._op("Cast<to=1>", mask))
        return self._op("Add", hidden, self._op("Add", branch, self._op("Mul", gap, 1e-5)))

    def _router(self, hidden):
        gate = self._linear(hidden)
        if self._pick(True, False):
            hot = self._choice("Equal", gate, self._op("ReduceMax", gate, [1]))
        else:
            hot = self._op("Equal", self._choice("ArgMax<axis=1>", gate), np.arange(WIDTH))
        return self._op("Add", hidden, self._linear(self._op("Cast<to=1>", hot), 0.02))

    def _threshold(self, hidden):
        is_kept = self._choice(self._pick(*COMPARISONS), self._linear(hidden), self._pick(0.0, 0.3))
        return self._op("Add", hidden, self._op("Where", is_kept, self._linear(hidden, 0.02), 0.0))

    def _quantize(self, hidden):
        levels = self._pick(15.0, 255.0)
        scaled = self._op("Mul", self._op("Sigmoid", self._linear(hidden)), levels)
        whole = self._choice("Cast<to=1>", self._op(f"Cast<to={self._pick(2, 5, 7)}>", scaled))
        return self._op("Add", hidden, self._op("Div", whole, levels))

    def _running_count(self, hidden):
        is_positive = self._choice("Greater", self._linear(hidden), 0.0)
        count = self._op("CumSum", self._op("Cast<to=1>", is_positive), 0)
        return self._op("Add", hidden, self._op("Div", count, 1.0 * self._tokens))

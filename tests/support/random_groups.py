"""Seeded graphs of elementwise ops, with broadcasts, narrow types and other ops among them."""

import random

import numpy as np

from support.graphs import model_of

SIZES = {"N": 3, "M": 5}
_INPUTS = {
    "x": ("float", ("N", "M", 4)),
    "y": ("float", ("N", "M", 4)),
    "column": ("float", ("N", 1, 1)),
    "row": ("float", ("M", 4)),
    "bias": ("float", (4,)),
    "k": ("int32", ("N", "M", 4)),
    "j": ("int32", (4,)),
    "mask": ("bool", ("M", 1)),
}
_CONSTANTS = {"half": "float", "two": "float", "deep": "float", "five": "int32", "bit": "uint32"}
# The node, its result's type and its operands' types. Each is correctly rounded.
_NODES = [
    *((op, "float", "float") for op in ("Abs", "Neg", "Relu", "Floor", "Identity", "Softsign")),
    *((op, "float", "float", "float") for op in ("Add", "Add", "Sub", "Mul", "Max", "Min")),
    ("Sum", "float", "float", "float", "float"),
    ("Where", "float", "bool", "float", "float"),
    ("Less", "bool", "float", "float"),
    ("Equal", "bool", "int32", "int32"),
    ("Xor", "bool", "bool", "bool"),
    ("Cast<to=1>", "float", "int32"),
    ("Cast<to=1>", "float", "bool"),
    ("CastLike", "float", "int32", "float"),
    ("Add", "int32", "int32", "int32"),
    ("BitwiseXor", "int32", "int32", "int32"),
    ("Cast<to=12>", "uint32", "int32"),
    ('BitShift<direction="RIGHT">', "uint32", "uint32", "bit"),
    ("Cast<to=6>", "int32", "uint32"),
]


def random_model(seed, count=24):
    rng = random.Random(seed)
    tensors = dict(_INPUTS)
    lines, read = [], set()

    def pick(kind, may_be_constant):
        if kind == "bit" or (may_be_constant and rng.random() < 0.2):
            return rng.choice([n for n, t in _CONSTANTS.items() if kind in (t, n)] or ["mask"])
        names = [name for name, (other, _) in tensors.items() if other == kind]
        return rng.choice(names[-3:] if rng.random() < 0.7 else names)

    while len(lines) < count:
        name, chance = f"t{len(lines)}", rng.random()
        if chance < 0.18:
            source = pick("float", False)
            shape = tensors[source][1]
            kept = f"{name} = CumSum({source}, axis)"
            measured = f"{name}s = Shape({source}) {name} = Expand(two, {name}s)"
            lines.append(kept if chance < 0.13 else measured)
            tensors[name] = ("float", shape)
            read.add(source)
            continue
        op, result, *kinds = rng.choice(_NODES)
        if "uint32" in kinds and all(kind != "uint32" for kind, _ in tensors.values()):
            continue
        operands = [pick(kind, index > 0) for index, kind in enumerate(kinds)]
        counted = operands[:1] if op == "CastLike" else operands
        shapes = [tensors[o][1] if o in tensors else (1,) * 3 * (o == "deep") for o in counted]
        tensors[name] = (result, _broadcast(shapes))
        lines.append(f"{name} = {op}({', '.join(operands)})")
        read.update(operands)

    outputs = [n for n in tensors if n not in _INPUTS and (n not in read or rng.random() < 0.1)]
    inputs, outputs = (
        ", ".join(f"{tensors[n][0]}[{','.join(map(str, tensors[n][1]))}] {n}" for n in names)
        for names in (_INPUTS, outputs)
    )
    constants = {"deep": np.float32([[[1.5]]]), "five": np.int32(5), "bit": np.uint32(1)}
    text = f"({inputs}) => ({outputs}) {{ {' '.join(lines)} }}"
    return model_of(text, 18, axis=np.array(0), **constants)


def _broadcast(shapes):
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)

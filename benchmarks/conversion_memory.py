"""Measures the peak memory of `trt-fuse fuse --precision fp16`, for each way to store weights.

python benchmarks/conversion_memory.py
"""

import functools
import tempfile
from pathlib import Path

import numpy as np
import onnx
from measured_cli import export_once, trt_fuse
from onnx import TensorProto, helper, numpy_helper

SIDE, LAYERS = 2048, 12
WEIGHT_BYTES = LAYERS * SIDE * SIDE * 4
STORAGES = ("external data", "initializers", "Constant nodes", "float_data")


def export(path: Path, storage: str, side: int) -> None:
    rng, nodes, initializers = np.random.default_rng(0), [], []
    for index in range(LAYERS):
        name, values = f"w{index}", rng.standard_normal((side, side), np.float32) / side**0.5
        if storage == "float_data":
            weight = helper.make_tensor(name, TensorProto.FLOAT, values.shape, values)
        else:
            weight = numpy_helper.from_array(values, name)
        if storage == "Constant nodes":
            nodes.append(helper.make_node("Constant", [], [name], value=weight))
        else:
            initializers.append(weight)
        nodes.append(helper.make_node("MatMul", [f"x{index}", name], [f"x{index + 1}"]))
    first, last = (
        helper.make_tensor_value_info(f"x{index}", TensorProto.FLOAT, [1, side])
        for index in (0, LAYERS)
    )
    graph = helper.make_graph(nodes, "layers", [first], [last], initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    onnx.save(model, path, save_as_external_data=storage == "external data")


def peak_bytes(storage: str, side: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.onnx")
        export_once(functools.partial(export, storage=storage, side=side), model)
        run = trt_fuse("fuse", model, "-o", model.with_name("out.onnx"), "--precision", "fp16")
    if not run.succeeded:
        raise SystemExit(f"Could not convert the model with {storage}.")
    return run.peak_bytes


def main() -> None:
    idle = peak_bytes("initializers", side=8)
    ratios = {storage: (peak_bytes(storage, SIDE) - idle) / WEIGHT_BYTES for storage in STORAGES}
    print(f"Peak memory beyond a tiny model's, for {WEIGHT_BYTES / 1e6:.0f} MB of weights:")
    for storage, ratio in ratios.items():
        print(f"  {storage}: {ratio:.1f} times the weights")


if __name__ == "__main__":
    main()

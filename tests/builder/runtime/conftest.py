"""Puts a real plugin layer where an Engine would have TensorRT's plan."""

from types import SimpleNamespace

import numpy as np
import pytest

import trt_fuse
from trt_fuse.builder.common.backends import TENSORRT
from trt_fuse.builder.runtime import engine as engine_module
from trt_fuse.builder.runtime.plan import Input
from trt_fuse.plugins.harness.device_memory import DeviceMemory
from trt_fuse.plugins.host import Layer, TensorSpec

CHANNELS = 24


class LayerPlan:
    """TransposeLayerNorm, from x, gamma and beta to y and t. Keeps the addresses of each run."""

    def __init__(self, dtype):
        self.dtype = np.dtype(dtype)
        parameter = Input(self.dtype, (CHANNELS,), (CHANNELS,))
        x = Input(self.dtype, (0, CHANNELS, 1, 1), (8, CHANNELS, 16, 16))
        self.inputs = {"x": x, "gamma": parameter, "beta": parameter}
        self.outputs = {"y": self.dtype, "t": self.dtype}
        self.operands = [list(self.inputs), list(self.outputs)]
        self.executions = []
        self.layer = Layer(
            "TransposeLayerNorm",
            {"output_transposed": 1},
            [TensorSpec(i.max_shape, i.dtype) for i in self.inputs.values()],
            [TensorSpec(i.min_shape, i.dtype) for i in self.inputs.values()],
        )
        self.workspace = DeviceMemory(self.layer.workspace_bytes)

    def set_shapes(self, shapes, host_values):
        self.layer.set_shapes([TensorSpec(shapes[name], self.dtype) for name in self.operands[0]])
        return {name: spec.shape for name, spec in zip("yt", self.layer.outputs, strict=True)}

    def execute(self, addresses, stream):
        assert all(address and address % 256 == 0 for address in addresses.values())
        self.executions.append(dict(addresses))
        sides = ([addresses[name] for name in side] for side in self.operands)
        self.layer.enqueue(*sides, self.workspace.address, stream)


@pytest.fixture
def layer_engine(tmp_path, monkeypatch):
    """An Engine that opens `path` gets a LayerPlan of type `dtype`, which is added to `plans`."""
    setup = SimpleNamespace(path=tmp_path / "layer.engine", dtype=np.float32, plans=[])
    setup.path.write_bytes(TENSORRT.plan_magic)

    def make_plan(provenance, gpu):
        setup.plans.append(LayerPlan(setup.dtype))
        return setup.plans[-1]

    monkeypatch.setattr(engine_module, "TensorRtPlan", make_plan)
    return setup


@pytest.fixture
def load(layer_engine):
    """`load(dtype, **options)` returns an Engine and the LayerPlan inside it."""
    engines = []

    def load(dtype=np.float32, **options):
        layer_engine.dtype = dtype
        engines.append(trt_fuse.Engine(layer_engine.path, **options))
        return engines[-1], layer_engine.plans.pop()

    yield load
    for engine in engines:
        engine.close()

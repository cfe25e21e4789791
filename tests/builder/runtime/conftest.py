"""Puts a real plugin layer where an Engine would have TensorRT's plan."""

from types import SimpleNamespace

import numpy as np
import pytest

import trt_fuse
from trt_fuse.builder.common.backends import TENSORRT
from trt_fuse.builder.runtime import engine as engine_module
from trt_fuse.builder.runtime.plan import Input
from trt_fuse.builder.trt.profiles import Ranges, holds
from trt_fuse.plugins.harness.device_memory import DeviceMemory
from trt_fuse.plugins.host import Layer, TensorSpec

CHANNELS = 24
ONE_PROFILE = [((0, CHANNELS, 1, 1), (2, CHANNELS, 4, 6), (8, CHANNELS, 16, 16))]


class LayerPlan:
    """TransposeLayerNorm, from x, gamma and beta to y and t. Keeps the addresses of each run."""

    def __init__(self, dtype, ranges):
        self.dtype = np.dtype(dtype)
        fixed = dict.fromkeys(("gamma", "beta"), ((CHANNELS,),) * 3)
        self.profiles = [Ranges({"x": x, **fixed}) for x in ranges]
        first = self.profiles[0].shapes
        self.inputs = {name: Input(self.dtype, low, high) for name, (low, _, high) in first.items()}
        self.outputs = {"y": self.dtype, "t": self.dtype}
        self.operands = [list(self.inputs), list(self.outputs)]
        self.executions = []
        self.switches = []
        self.scratch_bytes, self.scratches = 256, []
        self._configure(self.profiles[0])

    def _configure(self, profile):
        self.profile = profile
        self.layer = Layer(
            "TransposeLayerNorm",
            {"output_transposed": 1},
            [TensorSpec(high, self.dtype) for _, _, high in profile.shapes.values()],
            [TensorSpec(low, self.dtype) for low, _, _ in profile.shapes.values()],
        )
        self.workspace = DeviceMemory(self.layer.workspace_bytes)

    def set_profile(self, index, stream):
        """Each profile has its own layer and workspace, so a stale graph would be invalid."""
        self.switches.append(index)
        self._configure(self.profiles[index])

    def set_shapes(self, shapes, host_values):
        assert holds(self.profile.shapes["x"], shapes["x"])
        self.layer.set_shapes([TensorSpec(shapes[name], self.dtype) for name in self.operands[0]])
        return {name: spec.shape for name, spec in zip("yt", self.layer.outputs, strict=True)}

    def set_scratch(self, address):
        self.scratches.append(address)

    def execute(self, addresses, stream):
        assert all(address and address % 256 == 0 for address in addresses.values())
        self.executions.append(dict(addresses))
        sides = ([addresses[name] for name in side] for side in self.operands)
        self.layer.enqueue(*sides, self.workspace.address, stream)


@pytest.fixture
def layer_engine(tmp_path, monkeypatch):
    """An Engine that opens `path` gets a LayerPlan, which is added to `plans`.

    `dtype` is its type, and `ranges` has the min, opt and max shapes of x in each profile.
    """
    setup = SimpleNamespace(path=tmp_path / "layer.engine", dtype=np.float32, plans=[])
    setup.ranges = ONE_PROFILE
    setup.path.write_bytes(TENSORRT.plan_magic)

    def make_plan(provenance, gpu, allow_host_code, budget, shared_scratch):
        setup.loaded_with = (allow_host_code, budget)
        setup.plans.append(LayerPlan(setup.dtype, setup.ranges))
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

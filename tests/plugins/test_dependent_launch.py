"""TRT_FUSE_PDL turns programmatic dependent launch off. A process reads it once."""

import os
import subprocess
import sys

import pytest

from trt_fuse.plugins.gpu import current_gpu

pytestmark = pytest.mark.gpu

# Captures two launches, and prints the type of the graph's edge between them.
PROGRAM = """
import numpy as np
from cuda.bindings import driver
from trt_fuse.plugins.harness.device_memory import DeviceMemory, checked
from trt_fuse.plugins.gpu import current_gpu
from trt_fuse.plugins.host import Layer, TensorSpec

current_gpu()
layer = Layer("AxisSoftmax", {}, [TensorSpec((8, 8), np.dtype(np.float32))])
x, y = DeviceMemory(256), DeviceMemory(256)
stream = checked(driver.cuStreamCreate(0))
mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
checked(driver.cuStreamBeginCapture(stream, mode))
layer.enqueue([x.address], [y.address], 0, int(stream))
layer.enqueue([y.address], [x.address], 0, int(stream))
graph = checked(driver.cuStreamEndCapture(stream))
_, _, _, (edge,), _ = driver.cuGraphGetEdges(graph, 1)
print(driver.CUgraphDependencyType(edge.type).name)
"""


def run_with(value):
    environment = os.environ | {"TRT_FUSE_PDL": value}
    command = [sys.executable, "-c", PROGRAM]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("value", "edge"), [("", "PROGRAMMATIC"), ("0", "DEFAULT"), ("Off", "DEFAULT")]
)
def test_the_variable_decides_whether_launches_overlap(value, edge):
    if current_gpu().compute_capability < (9, 0) or "virtual" in os.environ.get("CUDAARCHS", ""):
        pytest.skip("launches overlap only in code for sm_90 or newer")
    done = run_with(value)
    assert done.stdout.strip() == f"CU_GRAPH_DEPENDENCY_TYPE_{edge}", done.stderr


def test_an_unknown_value_is_refused():
    assert "TRT_FUSE_PDL is 'never'; set it to 0 or 1" in run_with("never").stderr

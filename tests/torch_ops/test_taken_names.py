"""A user's operator may have the name of one of ours that a later release added."""

import subprocess
import sys

import pytest

pytest.importorskip("torch")

# In a process of its own, since the name stays taken.
PROGRAM = """
import pytest, torch, trt_fuse.torch
from torch.fx.experimental.proxy_tensor import make_fx
from trt_fuse.torch.swaps import layers

TEXT = "(x, shift) => (y, z) { y = Add(x, shift) z = Relu(y) }"
mine = trt_fuse.torch.make_operator(TEXT, "add_rmsnorm")
assert torch.ops.trt_fuse.add_rmsnorm is mine

def both(x, gamma):
    return torch.ops.trt_fuse.add_rmsnorm(x, gamma), layers.ops.add_rmsnorm(x, x, gamma)

# A traced graph finds its operators by name.
inputs = torch.ones(2, 8, device="meta"), torch.ones(8, device="meta")
(y, z), ours = make_fx(both)(*inputs)(*inputs)
assert y.shape == z.shape == ours.shape == (2, 8)

for name in ("add_rmsnorm", "geglu"):
    with pytest.raises(trt_fuse.InputError, match="exists already"):
        trt_fuse.torch.make_operator(TEXT, name)
"""


def test_the_name_means_the_users_operator_and_the_swaps_keep_ours():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

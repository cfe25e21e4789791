"""A conversion that passes its check agrees with FP32 when it really runs in 16 bits.

PRECISION_SEEDS=2000 tries more networks than the default.
"""

import os

import numpy as np
import pytest

import trt_fuse
from support.narrow_runs import converted, run
from support.random_networks import RandomNetwork

SEEDS = range(int(os.environ.get("PRECISION_SEEDS", "100")))
# Twice the checks' own, since `onnx.reference` also rounds inside an operator.
TOLERANCES = {"fp16": 0.06, "bf16": 0.2}


def disagreement(network, got, expected, tolerance):
    """Judges without the checks' code, and each column of the output by its own scale."""
    for name in network.position_masks:
        if (got[name] != expected[name]).any():
            return f"the mask {name} differs"
    for name in network.choices:
        if (share := np.mean(got[name] != expected[name])) > tolerance:
            return f"{share:.0%} of {name} differs"
    errors = np.abs(got["y"] - expected["y"]) / np.abs(expected["y"]).max(axis=0)
    return None if errors.max() <= tolerance else f"y is off by {errors.max():.0%} of its scale"


def passes(model, **options):
    try:
        return trt_fuse.check(model, fusions="none", **options).checks[0].status == "passed"
    except trt_fuse.CheckError:
        return False


@pytest.mark.parametrize(("precision", "tolerance"), TOLERANCES.items())
def test_a_conversion_is_right_or_does_not_pass(tmp_path, precision, tolerance):
    inputs, wrong, passed, caught = tmp_path / "inputs.npz", {}, 0, 0
    for seed in SEEDS:
        network = RandomNetwork(seed)
        np.savez(inputs, **network.feed)
        got = run(converted(network.model, tmp_path, precision, inputs=inputs), network.feed)
        fault = disagreement(network, got, run(network.model, network.feed), tolerance)
        if not passes(tmp_path / "model.onnx", precision=precision, inputs=inputs):
            caught += fault is not None
        elif fault:
            wrong[seed] = fault
        else:
            passed += any("float16" in t.dtype.name for t in got.values() if t is not None)
    print(f"{passed} of {len(SEEDS)} pass in 16 bits, and {caught} are rightly failed")
    assert not wrong, f"These seeds pass: {wrong}. The first is\n{RandomNetwork(min(wrong))}"
    # Neither failing everything nor converting nothing will do.
    assert passed > 0.75 * len(SEEDS)
    assert caught > 0

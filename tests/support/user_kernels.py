"""Small kernels and models for the tests of `trt_fuse.Kernel`."""

import functools
from pathlib import Path

import numpy as np
import onnx

import trt_fuse
from support.graphs import Outcome, assert_same_results, feed_for, model_of, vector
from trt_fuse.builder.kernels.loading import load_kernels
from trt_fuse.graph_passes import expand, fuse

EXAMPLE = Path(__file__).parents[2] / "examples/user_kernel"

# As transformers writes it, and TorchScript exports it.
LLAMA_NORM = """
    wide = Cast <to = 1> (x)
    squares = Pow(wide, two)
    mean = ReduceMean <axes = [-1]> (squares)
    padded = Add(mean, eps)
    root = Sqrt(padded)
    inverse = Div(one, root)
    unit = Mul(wide, inverse)
    narrow = CastLike(unit, x)
    y = Mul(w, narrow)
"""


@functools.cache
def rms_norm():
    return load_kernels([EXAMPLE / "kernels.py"])[0]


def norm_model(body=LLAMA_NORM, x="float[n,t,8]", y=None, opset=17, **constants):
    dtype = {"float16": np.float16, "double": np.float64}.get(x.partition("[")[0], np.float32)
    constants = {"w": vector(8, dtype=dtype)} | constants
    return model_of(f"({x} x) => ({y or x} y) {{ {body} }}", opset, **constants)


def function_text(text, opset=18):
    return f'<domain: "local", opset_import: ["" : {opset}]> Op {text}'


def kernel_of(text, opset=18, **options):
    """For tests of the pass, which never compile it."""
    defaults = {"source": "{}", "outputs": lambda x, *_: [x.shape], "blocks": 1}
    return trt_fuse.Kernel("mine", definition=function_text(text, opset), **defaults | options)


def fuse_with(kernel, model, reference=None):
    """Fuses, and asserts that the result still computes `reference`, or else the model."""
    outcome = Outcome(*fuse(model, [], [kernel.fusion]))
    plain = expand(outcome.fused)
    onnx.checker.check_model(plain.proto, full_check=True)
    assert_same_results(reference or model, plain, feed_for(model))
    return outcome


def assert_near_miss(kernel, model, code, words):
    fused, report = fuse(model, [], [kernel.fusion])
    assert fused.proto == model.proto
    (site,) = report.skipped
    assert (site.fusion, site.code) == (kernel.name, code), site
    assert words in site.reason


def edited_example(folder, *changes):
    """Copies the example there, replacing each text where it is. Returns the Python file."""
    texts = {name: (EXAMPLE / name).read_text() for name in ("kernels.py", "rms_norm.cu")}
    for old, new in changes:
        (name,) = [name for name, text in texts.items() if old in text]
        texts[name] = texts[name].replace(old, new)
    for name, text in texts.items():
        (folder / name).write_text(text)
    return folder / "kernels.py"

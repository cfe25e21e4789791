"""`check` refuses an engine that ENGINE.json shows to be another model's, with no GPU too."""

import pytest

import trt_fuse
from support.builder_models import parse, saved

pytestmark = pytest.mark.rtx

INPUTS = "float[N,4] x, double[1] t"
OUTPUTS = "float[N,4] y, int64[N,1] k"
NODES = "u = Cast<to=1>(t) y = Add(x, u) k = ArgMax<axis=1>(x)"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    model = parse(f"({INPUTS}) => ({OUTPUTS}) {{ {NODES} }}")
    path = saved(model, tmp_path_factory.mktemp("built"))
    return trt_fuse.build(path, backend="rtx", opt_shapes="x:2x4", cache=False).engine


def test_its_own_model_passes(cli, engine):
    assert cli("check", engine.with_suffix(".onnx"), engine).status == 0


@pytest.mark.parametrize(
    ("inputs", "outputs", "nodes", "words"),
    [
        (INPUTS, "float[N,4] y", NODES, "its outputs are y, k, and the model's are y"),
        (INPUTS, f"{OUTPUTS}, float[1] u", NODES, "the model's are y, k, u"),
        (INPUTS, "float[N,4] z, int64[N,1] k", NODES.replace("y =", "z ="), "are z, k"),
        (INPUTS.replace("double", "int32"), OUTPUTS, NODES, "input 't' is float32 [1]"),
        (f"{INPUTS}, float[1] s", OUTPUTS, NODES, "built for other inputs"),
        (INPUTS, "float16[N,4] y, int64[N,1] k", "y = Cast<to=10>(x) k = ArgMax<axis=1>(x)",
         "output 'y' is float32 [?,4], and the model's is float16 [N,4]"),
        (INPUTS, "float[N,?] y, int64[N,1] k", "y = Concat<axis=1>(x, x) k = ArgMax<axis=1>(x)",
         "the model's is float32 [N,8]"),
        (INPUTS, "float[N,4] y, int64[N] k", NODES.replace("axis=1", "axis=1, keepdims=0"),
         "output 'k' is int64 [?,1]"),
    ],
)  # fmt: skip
def test_another_model_is_refused(cli, tmp_path, engine, inputs, outputs, nodes, words):
    other = saved(parse(f"({inputs}) => ({outputs}) {{ {nodes} }}"), tmp_path)
    ended = cli("check", other, engine)
    assert ended.status == 2
    assert words in ended.err

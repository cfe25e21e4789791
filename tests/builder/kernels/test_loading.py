"""Kernel files and entry points, and where each mistake in them is reported."""

import codecs
import re

import pytest

from support.graphs import feed_for
from support.user_kernels import (
    EXAMPLE,
    LLAMA_NORM,
    edited_example,
    fuse_with,
    norm_model,
    rms_norm,
)
from trt_fuse import InputError, TrtFuseError
from trt_fuse.builder.checks.sites import plugin_attributes
from trt_fuse.builder.kernels.embed_code import embed_code
from trt_fuse.builder.kernels.loading import load_kernels
from trt_fuse.graph_passes import fuse
from trt_fuse.plugins.host import Layer, TensorSpec
from trt_fuse.plugins.jit.program import PLUGIN_FIELDS

INLINE = """\
import textwrap
import trt_fuse

SOURCE = OPENING
    __global__ void twice(Input0 x, Output0 y) {
      int64_t const i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
      if (i < x.size()) y[i] = x[i] + mistake;
    }
CLOSING

twice = trt_fuse.Kernel(
    "twice",
    source=SOURCE,
    definition='<opset_import: ["" : 17]> Twice (x) => (y) { y = Add(x, x) }',
    outputs=lambda x: [x.shape],
    blocks=lambda x: x.size.ceil_div(256),
)
"""


def line_of(text, file):
    (number,) = [n for n, line in enumerate(file.read_text().splitlines(), 1) if text in line]
    return number


def compiled(kernel, model):
    fused = fuse_with(kernel, model).fused
    embed_code(fused, [kernel])
    return fused


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("import trt_fuse", "import trt_fuse as", "SyntaxError"),
        ("import trt_fuse", "import no_such_package", "No module named 'no_such_package'"),
        ("import trt_fuse", "import json; json.loads('nonsense')", "JSONDecodeError"),
        ("import trt_fuse", "import sys; sys.exit(0)", "SystemExit"),
        ('("float16", 2048, 768)', '("float16", 2048, 768 // 0)', "ZeroDivisionError"),
        ("root = Sqrt(padded)", "root = Sqrt padded)", "isn't an ONNX function's text"),
        ("root = Sqrt(padded)", "root = Sqroot(padded)", "Sqroot is not a standard op of opset 18"),
        ("root = Sqrt(padded)", "root = Sqrt(paded)", "'paded' is neither an input nor computed"),
        ("root = Sqrt(padded)", "root = Sqrt(padded, eps)", "can't have 2 input"),
        ("root = Sqrt(padded)", "wide = Sqrt(padded)", "'wide' is defined twice"),
        ("root = Sqrt(padded)", "root = RandomNormalLike(padded)", "is random"),
        ("ReduceMean(squares, last)", "ReduceMean <axes = [-1]> (squares)", "no attribute 'axes'"),
        ("OneNode (x, weight)", "OneNode (x)", "pattern is invalid: it must have the definition's"),
        ("Cast <to = 1> (x)", "Cast(x) ", "Cast needs 'to' of type int"),
        ("@epsilon> ()", "@epsylon> ()", "@epsylon is not an attribute"),
        ("<epsilon: float = 1e-6>", "<epsilon>", "needs a type and a default"),
        ("<epsilon: float = 1e-6>", '<epsilon: string = "">', "one int or one float"),
        ("6> (x, weight)", "6> (x, weight, bias)", "nothing reads its input 'bias'"),
        ("6> (x, weight) => (y)", "6> (x, weight) => (z)", "no node computes its output 'z'"),
    ],
)
def test_a_mistake_is_reported_on_its_own_line(tmp_path, old, new, words):
    file = edited_example(tmp_path, (old, new))
    with pytest.raises(InputError, match=re.escape(words)) as raised:
        load_kernels([file])
    assert str(raised.value).startswith(f"{file}:{line_of(new, file)}: ")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"rms_norm",', '"geglu",', "'geglu' is taken"),
        ('"rms_norm",', '"pointwise",', "'pointwise' is taken"),
        ('"rms_norm",', '"all",', "'all' is taken"),
        ('"rms_norm",', '"rms norm",', "that of its CUDA function"),
        ('"rms_norm.cu"', '"absent.cu"', "absent.cu: No such file"),
        ("    outputs=", "    output=", "unexpected keyword argument 'output'"),
        ("    outputs=", '    dtypes=["float64"], outputs=', "not 'float64'"),
        ("    outputs=", '    ranks={"w": [1]}, outputs=', "the inputs are x, weight"),
        ("    outputs=", "    ranks=[], outputs=", "at least one choice"),
        ('"weight": (dtype', '"w": (dtype', "a dict with the inputs x, weight"),
        ("(dtype, (width,))", "(width,)", "weight must be a NumPy array"),
    ],
)
def test_a_bad_argument_is_reported_at_the_kernel(tmp_path, old, new, words):
    file = edited_example(tmp_path, (old, new))
    with pytest.raises(InputError, match=re.escape(words)) as raised:
        load_kernels([file])
    assert str(raised.value).startswith(f"{file}:{line_of('trt_fuse.Kernel(', file)}: ")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ([('"example"', '"trt_fuse"')], "is reserved"),
        ([('"example"', '""'), ("RMSNorm <", "Relu <")], "Relu is a standard op"),
        ([(', opset_import: ["" : 18]', "")], "must import an opset"),
    ],
)
def test_a_bad_header(tmp_path, changes, words):
    with pytest.raises(InputError, match=rf"kernels.py:10: .*{words}"):
        load_kernels([edited_example(tmp_path, *changes)])


def test_a_compile_error_in_a_cuda_file(tmp_path):
    (kernel,) = load_kernels([edited_example(tmp_path, ("rsqrtf", "mistake"))])
    source = tmp_path / "rms_norm.cu"
    with pytest.raises(InputError, match=rf"{source}\({line_of('mistake', source)}\): error"):
        compiled(kernel, norm_model())


@pytest.mark.parametrize(
    ("opening", "closing"), [('r"""', '"""'), ('"""\\', '"""'), ('textwrap.dedent("""', '""")')]
)
def test_a_compile_error_in_inline_source(tmp_path, opening, closing):
    file = tmp_path / "twice.py"
    file.write_text(INLINE.replace("OPENING", opening).replace("CLOSING", closing))
    with pytest.raises(InputError, match=rf"{file}\(7\): error"):
        compiled(*load_kernels([file]), norm_model("y = Add(x, x)"))


def test_a_source_without_the_kernel(tmp_path):
    (kernel,) = load_kernels([edited_example(tmp_path, (") rms_norm(", ") other("))])
    with pytest.raises(InputError, match=r"rms_norm.cu:1: .*rms_norm\(Input0, Input1, Output0\)"):
        compiled(kernel, norm_model())


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
@pytest.mark.parametrize("start", [b"", codecs.BOM_UTF8])
def test_files_as_windows_saves_them(tmp_path, start, ending):
    folder = tmp_path / "mes noyaux é"
    folder.mkdir()
    file = edited_example(folder, ("rsqrtf", "mistake"))
    line = line_of("mistake", folder / "rms_norm.cu")
    for path in folder.iterdir():
        path.write_bytes(start + path.read_bytes().replace(b"\n", ending))
    (kernel,) = load_kernels([file])
    assert kernel.definition == rms_norm().definition
    with pytest.raises(InputError, match=rf"(?s)rms_norm.cu\({line}\): error.*1 error detected"):
        compiled(kernel, norm_model())


@pytest.mark.parametrize("name", ["kernels.py", "rms_norm.cu"])
def test_utf_16_is_refused(tmp_path, name):
    file = edited_example(tmp_path)
    (tmp_path / name).write_text((tmp_path / name).read_text(), encoding="utf-16")
    with pytest.raises(InputError, match=f"{name} isn't UTF-8"):
        load_kernels([file])


def test_files_that_hold_no_kernel(tmp_path):
    (tmp_path / "empty.py").write_text("import trt_fuse\n")
    for path, words in [
        (tmp_path / "empty.py", "has no kernel"),
        (tmp_path / "absent.py", "No such file"),
        (tmp_path, "Is a directory"),
        (EXAMPLE / "rms_norm.cu", "Pass the Python file"),
    ]:
        with pytest.raises(InputError, match=words):
            load_kernels([path])


def test_one_name_is_one_kernel(tmp_path):
    file = edited_example(tmp_path)
    assert len(load_kernels([file, tmp_path / "." / "kernels.py"])) == 1
    with pytest.raises(InputError, match=f"Two kernels are named 'rms_norm': at {file}:5 and at"):
        load_kernels([file, EXAMPLE / "kernels.py"])


@pytest.mark.parametrize(
    "change",
    [
        ("kHeld = 4", "kHeld = 2"),
        ("1e-6", "1e-5"),
        ("2048).minimum", "1024).minimum"),
        ("    outputs=", '    dtypes=["float16"], outputs='),
    ],
)
def test_the_fingerprint_follows_the_files_and_not_their_folder(tmp_path, change):
    assert load_kernels([edited_example(tmp_path)])[0].fingerprint == rms_norm().fingerprint
    assert load_kernels([edited_example(tmp_path, change)])[0].fingerprint != rms_norm().fingerprint


def test_the_fingerprint_follows_what_the_python_reads(tmp_path, monkeypatch):
    file = edited_example(tmp_path, ("minimum(32)", "minimum(int(__import__('os').getenv('N')))"))
    prints = set()
    for warps in ("8", "16"):
        monkeypatch.setenv("N", warps)
        prints.add(load_kernels([file])[0].fingerprint)
    assert len(prints) == 2


def test_a_node_of_an_older_definition_is_refused(tmp_path):
    (changed,) = load_kernels([edited_example(tmp_path, ("Sqrt(padded)", "Exp(padded)"))])
    with pytest.raises(InputError, match="fused with another definition"):
        embed_code(fuse_with(rms_norm(), norm_model()).fused, [changed])


def test_no_name_of_a_models_reaches_the_source():
    def source_of(model):
        (node,) = fuse(model, [], [rms_norm().fusion])[0].proto.graph.node
        return rms_norm().program(node, ["float32"] * 2, ["float32"], [3, 1]).source

    renamed = norm_model()
    graph = renamed.proto.graph
    for item in (*graph.node, *graph.input, *graph.output, *graph.initializer):
        item.name += '"; #error\n'
    for names in (side for node in graph.node for side in (node.input, node.output)):
        names[:] = [f'{name}"; #error\n' for name in names]
    assert source_of(renamed) == source_of(norm_model())
    assert "constexpr float epsilon = 0x1.0624de0000000p-10f;" in source_of(renamed).text


def test_the_plugin_takes_its_shapes_and_requirements_from_the_python():
    model = norm_model(opset=13, body=LLAMA_NORM.replace("CastLike(unit, x)", "Identity(unit)"))
    (node,) = compiled(rms_norm(), model).proto.graph.node
    fields = {k: v for k, v in plugin_attributes(node).items() if k in PLUGIN_FIELDS}
    dtype = feed_for(model)["x"].dtype
    x = TensorSpec((2, 5, 8), dtype)
    assert Layer(node.op_type, fields, [x, TensorSpec((8,), dtype)]).outputs == [x]
    with pytest.raises(TrtFuseError, match="two sizes to be equal"):
        Layer(node.op_type, fields, [x, TensorSpec((4,), dtype)])


@pytest.mark.parametrize(
    "path", ["scale.cuh", "./scale.cuh", "../{name}/scale.cuh", "{folder}/scale.cuh"]
)
def test_no_header_is_read_as_the_cache_would_miss_its_changes(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scale.cuh").write_text("constexpr float scale = 3;\n")
    file, source = edited_example(tmp_path), tmp_path / "rms_norm.cu"
    include = f'#include "{path.format(name=tmp_path.name, folder=tmp_path)}"'
    source.write_text(f"\n{include}\n{source.read_text()}")
    with pytest.raises(InputError, match=r"rms_norm.cu[:(]2\b"):
        compiled(load_kernels([file])[0], norm_model())

"""examples/user_kernel, copied out of the checkout and used as a user would."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest

import trt_fuse
from support.graphs import assert_same_results, feed_for, vector
from support.user_kernels import EXAMPLE, LLAMA_NORM, edited_example, norm_model
from trt_fuse.builder.kernels.loading import load_kernels
from trt_fuse.graph_passes.io.model_io import load_model


@pytest.fixture
def command(tmp_path):
    """Runs `trt-fuse` in a folder that has model.onnx, and can import from its site/."""
    onnx.save(norm_model(x="float16[4,5,8]").proto, tmp_path / "model.onnx")
    folders = filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}

    def run(*words, status=0):
        program = [sys.executable, "-P", "-c", "from trt_fuse.cli import main; main()"]
        done = subprocess.run(
            [*program, *words], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


def ops_in(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_a_fused_model_expands_without_the_kernels_files(command, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "mine")
    done = command("fuse", "model.onnx", "-o", "fused.onnx", "--kernels", "mine/kernels.py")
    assert "rms_norm" in done.stdout
    (node,) = onnx.load(tmp_path / "fused.onnx").graph.node
    assert b".entry rms_norm(" in next(a.s for a in node.attribute if a.name == "ptx")

    shutil.rmtree(tmp_path / "mine")
    command("expand", "fused.onnx", "-o", "plain.onnx")
    original, plain = (load_model(tmp_path / name) for name in ("model.onnx", "plain.onnx"))
    assert "CompiledKernel" not in ops_in(tmp_path / "plain.onnx")
    assert_same_results(original, plain, feed_for(original))


@pytest.mark.rtx
@pytest.mark.parametrize("by_name", [False, True])
def test_an_engine_builds(command, tmp_path, by_name):
    edited_example(tmp_path)
    if by_name:
        model = norm_model("y = example.RMSNorm <epsilon = 0.25> (x, w)", "float16[4,8]").proto
        model.opset_import.add(domain="example", version=1)
        onnx.save(model, tmp_path / "model.onnx")
    command("build", "model.onnx", "--backend", "rtx", "--kernels", "kernels.py")
    record = json.loads((tmp_path / "model.engine.json").read_text())
    assert [site["fusion"] for site in record["fusions"]["fused"]] == ["rms_norm"]
    assert record["checks"]["graph"]["status"] == "passed"


def test_a_compile_error_exits_2_and_writes_nothing(command, tmp_path):
    edited_example(tmp_path, ("rsqrtf", "mistake"))
    done = command("fuse", "model.onnx", "-o", "fused.onnx", "--kernels", "kernels.py", status=2)
    assert re.search(r'rms_norm.cu\(\d+\): error: identifier "mistake"', done.stderr)
    assert not (tmp_path / "fused.onnx").exists()


def test_a_pattern_that_is_not_the_definition_fails_the_graph_check(tmp_path):
    pattern = '<opset_import: ["" : 17]> P (x, w) => (y) { e = Exp(x) y = Mul(e, w) }'
    file = edited_example(tmp_path, ("patterns=[", f"patterns=['{pattern}', "))
    onnx.save(norm_model("e = Exp(x) y = Mul(e, w)", "float[3,8]").proto, tmp_path / "m.onnx")
    with pytest.raises(trt_fuse.CheckError) as raised:
        trt_fuse.check(tmp_path / "m.onnx", kernels=[file])
    assert (raised.value.checks[0].name, raised.value.checks[0].status) == ("graph", "failed")


def install(folder, entry_point, *changes):
    """Has pip or uv install the example, as a package, into folder/site."""
    (folder / "source").mkdir()
    edited_example(folder / "source", *changes)
    wheel, info = folder / "my_norms-1.0-py3-none-any.whl", "my_norms-1.0.dist-info"
    files = {f"my_norms/{path.name}": path.read_text() for path in (folder / "source").iterdir()}
    files |= {
        "my_norms/__init__.py": "",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: my-norms\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[trt_fuse.kernels]\nnorm = {entry_point}\n",
    }
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
        archive.writestr(f"{info}/RECORD", "".join(f"{name},,\n" for name in files))
    tool = ["uv", "pip"] if importlib.util.find_spec("uv") else ["pip"]
    pip = [sys.executable, "-m", *tool, "install"]
    subprocess.run([*pip, "-q", "--no-index", "--target", folder / "site", wheel], check=True)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    def load(*arguments):
        install(tmp_path, *arguments)
        monkeypatch.syspath_prepend(tmp_path / "site")
        return load_kernels()

    yield load
    for module in ("my_norms", "my_norms.kernels"):
        sys.modules.pop(module, None)


def test_an_installed_kernel_needs_no_option(command, tmp_path):
    install(tmp_path, "my_norms.kernels:RMS_NORM")
    command("fuse", "model.onnx", "-o", "fused.onnx")
    assert ops_in(tmp_path / "fused.onnx") == ["CompiledKernel"]


def test_an_entry_point_may_name_a_module(installed, tmp_path):
    assert [kernel.name for kernel in installed("my_norms.kernels")] == ["rms_norm"]
    assert len(load_kernels([tmp_path / "site/my_norms/kernels.py"])) == 1
    with pytest.raises(trt_fuse.InputError, match="Two kernels are named"):
        load_kernels([EXAMPLE / "kernels.py"])


@pytest.mark.parametrize(
    ("entry_point", "changes", "message"),
    [
        ("my_norms.absent:K", [], "'norm = my_norms.absent:K' of my-norms: ModuleNotFoundError"),
        ("my_norms.kernels:__doc__", [], "it is no trt_fuse.Kernel"),
        ("my_norms.kernels", [("import trt_fuse", "1 / 0")], r"kernels.py:3: .*ZeroDivisionError"),
        ("my_norms.kernels", [("= Sqrt", "= Sqroot")], r"kernels.py:17: .*Sqroot"),
    ],
)
def test_a_broken_entry_point_names_its_package(installed, entry_point, changes, message):
    with pytest.raises(trt_fuse.InputError, match=f"{message}.*Correct or uninstall my-norms"):
        installed(entry_point, *changes)


def test_the_manuals_kernel_fuses(tmp_path):
    manual = (EXAMPLE.parents[1] / "docs/kernels.md").read_text()
    (tmp_path / "swiglu.py").write_text(re.search("```python\n(.*?)```", manual, re.DOTALL)[1])
    body = "u = Tanh(x) s = Sigmoid(x) m = Mul(s, x) y = Mul(u, m)"
    onnx.save(norm_model(body, "float16[3,1001]").proto, tmp_path / "m.onnx")
    result = trt_fuse.check(tmp_path / "m.onnx", kernels=[tmp_path / "swiglu.py"])
    assert [site.fusion for site in result.report.fused] == ["swiglu"]
    assert result.checks[0].status == "passed"


@pytest.mark.gpu
def test_the_site_check_passes_the_example_and_fails_a_wrong_kernel(command, tmp_path):
    edited_example(tmp_path)
    done = command("check", "model.onnx", "--kernels", "kernels.py")
    assert re.search(r"Sites check +passed", done.stdout)
    edited_example(tmp_path, ("value * value", "value * value * 2"))
    done = command("check", "model.onnx", "--kernels", "kernels.py", status=1)
    assert re.search(r"The sites check failed: .* is off by", done.stderr)


# Scalar loads, one warp, several, and more of each than a block holds in registers.
@pytest.mark.gpu
@pytest.mark.parametrize("width", [1, 7, 768, 4096, 4099, 40000])
@pytest.mark.parametrize(
    ("stored", "weights"),
    [
        ("float32", "float32"),
        ("float16", "float16"),
        ("bfloat16", "bfloat16"),
        ("float16", "float32"),
    ],
)
def test_the_example_is_right_in_every_regime(tmp_path, stored, weights, width):
    onnx.save(wide_norm(stored, weights, width), tmp_path / "m.onnx")
    result = trt_fuse.check(tmp_path / "m.onnx", kernels=[edited_example(tmp_path)])
    assert [site.fusion for site in result.report.fused] == ["rms_norm"]
    assert [check.status for check in result.checks[:2]] == ["passed", "passed"]


@pytest.mark.parametrize(("stored", "weights"), [("bfloat16", "bfloat16"), ("float16", "float32")])
def test_narrow_types_go_straight_to_the_plugin(tmp_path, stored, weights):
    onnx.save(wide_norm(stored, weights, 7), tmp_path / "m.onnx")
    trt_fuse.fuse(tmp_path / "m.onnx", tmp_path / "f.onnx", kernels=[EXAMPLE / "kernels.py"])
    assert ops_in(tmp_path / "f.onnx") == ["CompiledKernel"]


def wide_norm(stored, weights, width):
    """The norm with all its arithmetic in FP32."""
    body = LLAMA_NORM.partition("narrow =")[0]
    body += "scale = Cast <to = 1> (w) scaled = Mul(unit, scale) y = CastLike(scaled, x)"
    x = f"{stored.removesuffix('32')}[3,2,{width}]"
    return norm_model(body, x, w=vector(width, dtype=np.dtype(weights))).proto

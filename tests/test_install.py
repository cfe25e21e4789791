"""The package finds a compiler, and installs and runs outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.cmake import ONE_ARCHITECTURE, build_example, configure

ROOT = Path(__file__).parents[1]
LIBRARY = "trt_fuse/plugins/libtrt_fuse_plugins.so"
CUDA_VARIABLES = ("CUDACXX", "CUDA_HOME")


def run(*command, cwd=None, **variables):
    inherited = {k: v for k, v in os.environ.items() if k not in (*CUDA_VARIABLES, "PYTHONPATH")}
    environment = inherited | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} exited {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def stand_in_nvcc(toolkit, release):
    """A toolkit whose nvcc only states its release."""
    nvcc = toolkit / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
    nvcc.chmod(0o755)
    return nvcc


def system_with(folder, *, cuda_home, on_path):
    """The environment of a machine that has these releases of nvcc, and no other."""
    stand_in_nvcc(folder / "home", cuda_home)
    nvcc = stand_in_nvcc(folder / "path", on_path)
    return {"CUDA_HOME": folder / "home", "PATH": f"{nvcc.parent}:{os.environ['PATH']}"}


def chosen_by_cmake(folder, python=sys.executable, **variables):
    if not shutil.which("cmake"):
        pytest.skip("CMake is not installed")
    script = folder / "choose.cmake"
    script.write_text(
        f'include("{ROOT}/cmake/FindNvcc.cmake")\nmessage("${{CMAKE_CUDA_COMPILER}}")'
    )
    return Path(run("cmake", f"-DPython_EXECUTABLE={python}", "-P", script, **variables).strip())


@pytest.mark.parametrize(
    ("cuda_home", "on_path", "expected"),
    [("13.1", "13.0", "home"), ("12.9", "13.0", "path"), ("12.9", "14.0", "nvidia/cu13")],
)
def test_nvcc_is_downloaded_exactly_when_cmake_will_use_it(tmp_path, cuda_home, on_path, expected):
    pytest.importorskip("scikit_build_core")
    system = system_with(tmp_path, cuda_home=cuda_home, on_path=on_path)
    ask = "import build_backend; print(build_backend.get_requires_for_build_wheel())"
    requirements = run(sys.executable, "-c", ask, cwd=ROOT, PYTHONPATH=ROOT / "cmake", **system)
    assert ("nvcc" in requirements) == (expected == "nvidia/cu13")

    stand_in_nvcc(tmp_path / "nvidia/cu13", "13.0")
    (tmp_path / "nvidia_cuda_nvcc-13.0.dist-info").mkdir()
    (tmp_path / "nvidia_cuda_nvcc-13.0.dist-info/METADATA").write_text("Name: nvidia-cuda-nvcc\n")
    chosen = chosen_by_cmake(tmp_path, PYTHONPATH=tmp_path, **system)
    assert chosen == tmp_path / expected / "bin" / "nvcc"


def test_cmake_says_what_it_found_and_what_to_install(tmp_path):
    system = system_with(tmp_path, cuda_home="12.9", on_path="11.8")
    with pytest.raises(RuntimeError, match=r"(?s)needs nvcc 13.*12\.9.*11\.8.*pip install"):
        chosen_by_cmake(tmp_path, python=tmp_path / "no-python", **system)


def uv(*arguments, **variables):
    pytest.importorskip("uv", reason="uv is not installed; scripts/test installs it")
    return run(sys.executable, "-m", "uv", *arguments, **variables)


@pytest.fixture
def clone(tmp_path):
    """A repository of the checkout's files as they are now, committed or not."""
    clone = tmp_path / "clone"
    for name in run("git", "ls-files", "-coz", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    run("git", "init", cwd=clone)
    run("git", "add", ".", cwd=clone)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    run("git", *author, "commit", "--no-gpg-sign", "-m", "Copy", cwd=clone)
    return clone


def assert_builds_the_unet(venv, folder):
    python, command = venv / "bin/python", venv / "bin/trt-fuse"
    (site_packages,) = venv.glob("lib/python*/site-packages")
    (record,) = site_packages.glob("trt_fuse-*.dist-info/RECORD")
    installed = {Path(line.split(",")[0]) for line in record.read_text().splitlines()}
    installed.remove(Path("../../../bin/trt-fuse"))
    assert {path.parts[0] for path in installed} == {"trt_fuse", record.parent.name}
    with_sources = {
        "/".join(path.parts[1:3])
        for path in installed
        if path.parts[0] == "trt_fuse" and path.suffix not in (".py", ".pyc", ".so", ".typed")
    }
    assert with_sources == {"plugins/jit", "plugins/include", "plugins/ops", "plugins/share"}
    assert [p.name for p in installed if p.suffix == ".txt" and "ops" in p.parts] == ["ops.txt"]

    library = Path(run(command, "plugin-path", cwd=folder).strip())
    assert library.samefile(site_packages / LIBRARY)
    run(python, "-c", f"import ctypes; ctypes.CDLL('{library}').getCreators")
    run(python, "-m", "trt_fuse.models", "unet", "-o", "unet.onnx", cwd=folder)
    run(command, "fuse", "unet.onnx", "-o", "fused.onnx", "--report", "report.json", cwd=folder)
    assert len(json.loads((folder / "report.json").read_text())["fused"]) == 37
    run(command, "build", "unet.onnx", "--backend", "rtx", cwd=folder)
    assert (folder / "unet.engine").read_bytes()[1:4] == b"trt"


def assert_serves_other_tools(venv, folder):
    """Polygraphy finds the patterns, and CMake the package. Needs the UNet in `folder`."""
    patterns = run(venv / "bin/python", "-m", "trt_fuse.builder.polygraphy_plugins", cwd=folder)
    match = (venv / "bin/polygraphy", "plugin", "match", "unet.onnx")
    run(*match, "--plugin-dir", patterns.strip(), cwd=folder)
    assert (folder / "config.yaml").read_text().count("site:") == 37

    prefix = Path(run(venv / "bin/trt-fuse", "plugin-path", cwd=folder).strip()).parent
    example = build_example(folder / "example", f"-DCMAKE_PREFIX_PATH={prefix}", ONE_ARCHITECTURE)
    run(sys.executable, "-c", f"import ctypes; ctypes.CDLL('{example}').getCreators")
    build = configure(
        folder,
        prefix,
        "find_package(trt_fuse REQUIRED)",
        "file(GENERATE OUTPUT ours CONTENT $<TARGET_FILE:trt_fuse::plugins>)",
    )
    assert (prefix / "libtrt_fuse_plugins.so").samefile((build / "ours").read_text())


@pytest.mark.slow
def test_from_a_wheel_built_through_the_sdist_with_nvcc_from_pypi(clone, tmp_path):
    system = system_with(tmp_path, cuda_home="12.9", on_path="12.9")
    uv("build", "--python", sys.executable, "--out-dir", tmp_path / "dist", clone, **system)
    shutil.rmtree(clone)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    assert "-py3-none-linux_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        assert b"libcudart.so" not in archive.read(LIBRARY)

    uv("venv", "--python", sys.executable, tmp_path / "venv")
    uv("pip", "install", "--python", tmp_path / "venv", f"{wheel}[rtx]")
    assert_builds_the_unet(tmp_path / "venv", tmp_path)
    assert_serves_other_tools(tmp_path / "venv", tmp_path)


@pytest.mark.slow
def test_from_a_git_url_with_pip(clone, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(tmp_path / "venv/bin/pip", "install", f"trt-fuse[rtx] @ git+file://localhost{clone}")
    shutil.rmtree(clone)
    assert_builds_the_unet(tmp_path / "venv", tmp_path)

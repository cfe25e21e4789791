"""Runs CMake, and builds the C++ example with it."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/cpp_plugin"
# It compiles soonest, and every supported GPU can run it.
ONE_ARCHITECTURE = "-DCMAKE_CUDA_ARCHITECTURES=75-virtual"


def cmake(*arguments):
    """Raises RuntimeError with the output on one line, as CMake wraps its messages."""
    if not shutil.which("cmake"):
        pytest.skip("CMake is not installed")
    generator = {"CMAKE_GENERATOR": "Ninja"} if shutil.which("ninja") else {}
    command = ["cmake", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | generator, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(" ".join(f"{done.stdout}{done.stderr}".split()))


def build_example(folder, *options):
    """Builds a copy of it in `folder`, and returns the library."""
    source = shutil.copytree(EXAMPLE, folder / "my plugins")
    cmake("-S", source, "-B", folder / "build", *options)
    cmake("--build", folder / "build")
    return folder / "build/libacme_plugins.so"


def configure(folder, prefix, *lines, languages="CXX"):
    """Configures a project of these lines in `folder`, and returns its build folder."""
    start = ["cmake_minimum_required(VERSION 3.25)", f"project(user LANGUAGES {languages})"]
    (folder / "CMakeLists.txt").write_text("\n".join([*start, *lines]))
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
    cmake("-S", folder, "-B", folder / "build", *options)
    return folder / "build"

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from trt_fuse.install import install_command

ROOT = Path(__file__).parents[1]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
# Followed by "@ URL", the name is not looked up in an index.
BY_NAME = re.compile(r"""(trt[-_]fuse\[[^]]*\]|pip3? install.*[ '"]trt[-_]fuse(?![\w\[.]))(?! @)""")


@pytest.mark.parametrize("extra", sorted(EXTRAS.keys() - {"dev"}))
def test_the_command_installs_the_extra_for_this_interpreter(extra, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my env's/python")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: object())
    shell = subprocess.run(
        f"printf '%s\\n' {install_command(extra)}", shell=True, capture_output=True, text=True
    )
    words = shell.stdout.splitlines()
    assert words[:4] == ["/my env's/python", "-m", "pip", "install"]
    assert set(map(Requirement, words[4:])) == set(map(Requirement, EXTRAS[extra]))


def test_an_environment_without_pip_is_given_uv(monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    assert shlex.split(install_command("ray"))[:5] == [
        *("uv", "pip", "install", "--python", sys.executable)
    ]


def test_nothing_tells_users_to_install_trt_fuse_from_an_index():
    folders = "benchmarks builder cmake docs examples graph_passes models plugins scripts src"
    files = [ROOT / "README.md", *(f for name in folders.split() for f in (ROOT / name).rglob("*"))]
    found = [
        f"{file.relative_to(ROOT)}: {line}"
        for file in files
        if file.is_file() and file.suffix in ("", ".py", ".md", ".cmake", ".txt")
        for line in file.read_text(errors="replace").splitlines()
        if BY_NAME.search(line)
    ]
    assert not found

"""The examples in docs/cli.md run, and its tables are complete."""

import json
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer.main

import trt_fuse
from trt_fuse.cli.commands import app
from trt_fuse.graph_passes.repairs.driver import all_rules

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/cli.md").read_text()


def example(language):
    return re.search(f"```{language}\n(.*?)```", MANUAL, re.DOTALL)[1]


@pytest.mark.slow
@pytest.mark.rtx
def test_the_examples_run(cli, capfd):
    for line in example("sh").splitlines():
        program, *words = shlex.split(line)
        if program == "python":
            subprocess.run([sys.executable, *words], check=True)
        else:
            assert cli(*words).status == 0, line
    exec(example("python"), {})
    assert capfd.readouterr().out.startswith("unet.engine 37\ngraph passed")
    for field in json.loads(Path("unet.engine.json").read_text()):
        assert f"| `{field}` |" in MANUAL


@pytest.mark.parametrize("name", ["build", "check", "fuse", "expand", "doctor", "plugin-path"])
def test_every_command_and_option_is_described(name):
    assert f"| `{name}" in MANUAL
    for parameter in typer.main.get_command(app).commands[name].params:
        if parameter.param_type_name == "option":
            assert any(spelling in MANUAL for spelling in parameter.opts)


def test_every_option_of_bench_engine_is_described():
    page = (ROOT / "docs/selection.md").read_text().partition("## `bench")[2]
    command = typer.main.get_command(app).commands["bench"].commands["engine"]
    options = [p.opts[0] for p in command.params if p.param_type_name == "option"]
    assert [o for o in options if o not in page and o not in MANUAL] == []


def test_every_public_name_and_every_extra_is_described():
    assert [name for name in trt_fuse.__all__ if f"`{name}" not in MANUAL] == []
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/install.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(extras)


def test_every_kind_of_repair_is_described():
    page = (ROOT / "docs/repairs.md").read_text()
    assert {rule.kind for rule in all_rules() if f"| `{rule.kind}` |" not in page} == set()

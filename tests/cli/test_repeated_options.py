import logging

import onnx
import pytest
import typer.main

from support.builder_models import parse, saved
from trt_fuse.builder.options import BuildOptions
from trt_fuse.builder.rewrite.fusions import starting_fusions
from trt_fuse.cli.commands import app
from trt_fuse.errors import InputError

THREE_OUTPUTS = """(float[2,8] x) => (float[2,8] w, float[2,8] y, float[8,2] z) {
    w = Relu(x) y = Softmax(x) z = Transpose(x)
}"""


def single_options(command, path=()):
    for name, inner in getattr(command, "commands", {}).items():
        yield from single_options(inner, (*path, name))
    for option in command.params:
        if option.param_type_name == "option" and not (option.multiple or option.is_flag):
            yield path, option.opts


def test_every_option_of_one_value_refuses_two(cli):
    options = list(single_options(typer.main.get_command(app)))
    assert (("bench", "models"), ["--only"]) in options
    for command, spellings in options:
        ended = cli(*command, f"{spellings[0]}=1", spellings[-1], "2")
        assert ended.status == 2
        assert f"{spellings[0]} takes one value, but is given '1' and '2'" in ended.err


def test_one_value_may_be_repeated(cli, tmp_path):
    model = saved(parse(THREE_OUTPUTS), tmp_path)
    assert cli("fuse", model, "-o", "a.onnx", "--output", "a.onnx").status == 0


def test_outputs_and_fusions_add_up(cli, tmp_path):
    model = saved(parse(THREE_OUTPUTS), tmp_path)
    words = ["--outputs", "y", "--fusions", "softmax", "--outputs", "z", "--fusions", "transpose"]
    assert "Fused: 1 softmax, 1 transpose" in cli("fuse", model, "-o", "a.onnx", *words).out
    assert [value.name for value in onnx.load("a.onnx").graph.output] == ["y", "z"]
    assert "2 outputs and 2 sites" in cli("check", model, *words).out


def test_none_stands_alone(cli, tmp_path):
    fuse = ["fuse", saved(parse(THREE_OUTPUTS), tmp_path), "-o", "a.onnx", "--fusions", "none"]
    assert cli(*fuse, "--fusions", "none").status == 0
    ended = cli(*fuse, "--fusions", "softmax")
    assert (ended.status, "none beside other names" in ended.err) == (2, True)


@pytest.mark.parametrize("fusions", ["auto,softmax", ["softmax", "auto"]])
def test_names_beside_auto_join_all(fusions):
    assert "auto" in BuildOptions(fusions=fusions).fusions
    names, every = (starting_fusions(BuildOptions(fusions=f).fusions) for f in (fusions, "all"))
    assert set(names) == {*every, "softmax"}


@pytest.mark.parametrize(
    ("words", "function"),
    [(["build"], "build"), (["build", "-j", "2"], None), (["pipeline"], "build_pipeline")],
)
def test_building_commands_pass_on_every_value_and_show_the_log(cli, monkeypatch, words, function):
    def record(*_, fusions, **keywords):
        logging.getLogger("trt_fuse.tensorrt").debug("a line of the log")
        raise InputError(f"got {fusions}")

    target = f"trt_fuse.{function}" if function else "trt_fuse.build_all"
    monkeypatch.setattr(target, record)
    words = [*words, "model", "-o", "out", "--fusions", "auto", "--fusions", "bmm"]
    assert cli(*words, "--verbose").err == "a line of the log\nerror: got auto,bmm\n"
    assert cli(*words).err == "error: got auto,bmm\n"

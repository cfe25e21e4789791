import pytest
from typer.testing import CliRunner

from support.builder_models import saved
from support.heads import loss_and_logits
from support.user_kernels import edited_example
from trt_fuse.builder import steps
from trt_fuse.builder.common.child import no_progress
from trt_fuse.builder.options import BuildOptions
from trt_fuse.cli.commands import app
from trt_fuse.errors import InputError


def bench(*arguments):
    CliRunner().invoke(app, ["bench", "engine", *map(str, arguments)], catch_exceptions=False)


def test_a_kernels_file_is_loaded_and_never_overwritten(tmp_path):
    file = edited_example(tmp_path)
    with pytest.raises(InputError, match="rms_norm"):  # among the fusions that it offers
        bench("model.onnx", "--kernels", file, "--fusions", "unknown")
    with pytest.raises(InputError, match="it is an input"):
        bench("model.onnx", "--kernels", file, "--json", file)


def test_the_builder_itself_protects_a_kernels_file(tmp_path):
    file, model = edited_example(tmp_path), saved(loss_and_logits().proto, tmp_path)
    with pytest.raises(InputError, match="it is an input"):
        steps.compare_with_stock(
            model, [file], BuildOptions(fusions="all", kernels=[file]), no_progress
        )


@pytest.mark.parametrize(("flags", "cache"), [([], True), (["--no-cache"], False)])
def test_no_cache_reaches_the_builder(monkeypatch, flags, cache):
    def stop(model, written, options, progress):
        raise InputError(f"cache={options.cache}")

    monkeypatch.setattr(steps, "compare_with_stock", stop)
    with pytest.raises(InputError, match=f"cache={cache}"):
        bench("model.onnx", *flags)

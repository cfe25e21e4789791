import numpy as np
import pytest

from trt_fuse.builder.kernels import compile as compile_kernels
from trt_fuse.builder.kernels.compile import compile_programs
from trt_fuse.errors import InputError
from trt_fuse.plugins.gpu import Gpu
from trt_fuse.plugins.jit import nvrtc
from trt_fuse.plugins.jit.program import pointwise_program


def scaling(factor, rank=1):
    return pointwise_program(f"out0 = in0 * {factor};", [np.float32], [np.float32], [rank])


@pytest.fixture
def compilations(monkeypatch):
    """The sources that this process really compiles."""
    sources, real = [], nvrtc.compile_source

    def recorded(source, target):
        sources.append(source)
        return real(source, target)

    monkeypatch.setattr(nvrtc, "compile_source", recorded)
    return sources


def test_programs_that_differ_only_in_rank_share_one_compilation(compilations):
    first, second = compile_programs([scaling(3, rank=1), scaling(3, rank=2)], cache=False)
    assert len(compilations) == 1
    assert first["cubin"] == second["cubin"]
    assert (first["inputs"], second["inputs"]) == ("float32:1", "float32:2")


def test_workers_compile_in_order_and_a_second_run_compiles_nothing(compilations, monkeypatch):
    programs = [scaling(3), scaling(5), scaling(3), scaling(7)]
    fractions = []
    fields = compile_programs(programs, progress=lambda _, done: fractions.append(done), workers=2)
    three, five, seven = "0f40400000", "0f40A00000", "0f40E00000"
    assert all(n in f["ptx"] for n, f in zip([three, five, three, seven], fields, strict=True))
    assert fractions == pytest.approx([0, 1 / 3, 2 / 3, 1])

    monkeypatch.delattr(compile_kernels, "run_all")
    assert compile_programs(programs, workers=2) == fields
    assert compilations == []


@pytest.mark.parametrize("change", ["cache off", "target", "compiler", "header", "options"])
def test_what_could_change_the_code_compiles_it_again(change, compilations, monkeypatch):
    compile_programs([scaling(3)])
    edited = {name: text + "\n" for name, text in nvrtc.headers().items()}
    patches = {
        "target": ("target_for", lambda capability: 86),
        "compiler": ("version", lambda: "99.0"),
        "header": ("headers", lambda: edited),
        "options": ("OPTIONS", (*nvrtc.OPTIONS, "--fmad=false")),
    }
    if change in patches:
        monkeypatch.setattr(nvrtc, *patches[change])
    compile_programs([scaling(3)], cache=change != "cache off")
    assert len(compilations) == 2


def test_portable_code_is_for_ampere_whatever_the_gpu(monkeypatch):
    monkeypatch.setattr(compile_kernels, "current_gpu", lambda: Gpu("NVIDIA H100", (9, 0)))
    assert ".target sm_90" in compile_programs([scaling(3)])[0]["ptx"]
    assert ".target sm_80" in compile_programs([scaling(3)], portable=True)[0]["ptx"]


def test_a_workers_compile_error_reaches_the_caller():
    with pytest.raises(InputError, match=r'"nothing" is undefined'):
        compile_programs([scaling(3), scaling("nothing")], workers=2)


def test_a_gpu_newer_than_the_compiler_gets_code_that_it_can_run():
    assert nvrtc.target_for((9, 0)) == 90
    assert 120 <= nvrtc.target_for((99, 0)) < 990


@pytest.mark.parametrize("types", [["float16"] * 2, ["float32"] * 8, ["float16", "int64", "int32"]])
def test_a_pointwise_kernel_moves_whole_vectors_and_keeps_them_in_registers(types):
    total = " + ".join(f"in{index}" for index in range(len(types)))
    program = pointwise_program(f"out0 = {total};", types, types[:1], [2] * len(types))
    ptx = nvrtc.compile_source(program.source, 90)["ptx"]
    assert "ld.global.v4" in ptx and "st.global.v4" in ptx
    assert ".local" not in ptx


@pytest.mark.parametrize("workers", [1, 2])
def test_a_cache_that_cannot_be_written_gives_a_warning(workers, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    warnings = []
    fields = compile_programs([scaling(3), scaling(5)], workers=workers, warn=warnings.append)
    assert all(code["cubin"] for code in fields)
    assert len(warnings) == 2 and all("The kernel was not cached" in text for text in warnings)

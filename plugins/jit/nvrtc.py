"""Compiles CUDA source with NVRTC, which needs no GPU. Workers import it, so it stays light."""

import base64
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from trt_fuse.errors import InputError, TrtFuseError
from trt_fuse.install import pip_command

CODE_FIELDS = ("target", "cubin", "ptx")
OPTIONS = (
    "--std=c++20",
    "--device-as-default-execution-space",  # or NVRTC 13.0 takes a generic lambda for host code
    "--no-source-include",  # the cache wouldn't know of a header in the working folder
)

_HEADERS = ("prelude.cuh", "pointwise.cuh", "pointwise_arguments.h")


@dataclass(frozen=True)
class Source:
    text: str
    name: str
    entry: str  # a kernel that it must define
    if_missing: str = "The source defines no kernel."


@functools.cache
def headers() -> dict[str, str]:
    """Returns the text of every header that a source can include, by name."""
    return {name: Path(__file__).with_name(name).read_text() for name in _HEADERS}


def version() -> str:
    try:
        return ".".join(map(str, _checked(nvrtc.nvrtcVersion())))
    except RuntimeError as error:  # the bindings look for the library at their first call
        command = pip_command("nvidia-cuda-nvrtc>=13,<14")
        raise InputError(f"NVRTC is not installed: {command}") from error


def target_for(compute_capability: tuple[int, int]) -> int:
    """Returns the newest architecture that NVRTC knows and this GPU runs, as in 90 for sm_90."""
    major, minor = compute_capability
    (known,) = _checked(nvrtc.nvrtcGetSupportedArchs())
    return int(max(arch for arch in known if arch <= 10 * major + minor))


def compile_source(source: Source, target: int) -> dict[str, str]:
    """Compiles to the plugin's CODE_FIELDS: a cubin for `target`, and PTX for later GPUs."""
    options = [option.encode() for option in (*OPTIONS, f"--gpu-architecture=sm_{target}")]
    with _program(source) as program:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _text(_read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
            raise InputError(f"The kernel doesn't compile:\n{log.strip() or status.name}")
        ptx = _text(_read(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX))
        cubin = _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    if f".entry {source.entry}(" not in ptx:
        raise InputError(source.if_missing)
    return {"target": str(target), "cubin": base64.b64encode(cubin).decode(), "ptx": ptx}


@contextmanager
def _program(source: Source) -> Iterator[Any]:
    names, texts = ([item.encode() for item in side] for side in (headers(), headers().values()))
    text = source.text.encode(errors="surrogateescape")  # it may hold a file's name
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(text, source.name.encode(), len(names), texts, names)
    )
    try:
        yield program
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: Any, get_size: Any, get: Any) -> bytes:
    (size,) = _checked(get_size(program))
    buffer = bytearray(size)
    _checked(get(program, buffer))
    return bytes(buffer)


def _text(data: bytes) -> str:
    return data.rstrip(b"\0").decode(errors="replace")


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    status, *values = result
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise TrtFuseError(f"NVRTC failed with {status.name}.")
    return tuple(values)

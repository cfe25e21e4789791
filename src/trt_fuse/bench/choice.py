"""Which cases a run of the kernel benchmark has."""

from collections.abc import Callable, Sequence
from pathlib import Path

from trt_fuse.bench.cases import CASES, Case
from trt_fuse.bench.compiled import cases_of
from trt_fuse.bench.pointwise_cases import POINTWISE_CASES
from trt_fuse.builder.user_kernels.loading import load_kernels
from trt_fuse.errors import InputError


def choose_cases(words: str, files: Sequence[Path], warn: Callable[[str], None]) -> list[Case]:
    """Those of users' kernels, and ours too unless `files` are named, whose labels hold `words`."""
    kernels = load_kernels(files)
    theirs = [case for kernel in kernels for case in cases_of(kernel)]
    cases: list[Case] = [*theirs] if files else [*CASES, *POINTWISE_CASES, *theirs]
    for kernel in (kernel for kernel in kernels if not kernel.examples):
        lack = f"{kernel.place}: {kernel.name} has no inputs to be timed on. Give it `examples`."
        if not cases:
            raise InputError(lack)
        warn(lack)

    def is_named(case: Case) -> bool:
        return all(word in case.label for word in words.split())

    if not any(map(is_named, cases)):
        raise InputError(f"No case is named {words!r}. They look like {cases[0].label!r}.")
    for case in filter(is_named, theirs):
        case.plugin(case.specs)  # a mistake shows at once, and with no GPU
    return list(filter(is_named, cases))

"""Selects the cases for a run of the kernel benchmark."""

from collections.abc import Callable, Sequence
from pathlib import Path

from trt_fuse.bench.case import Case
from trt_fuse.bench.cases import CASES
from trt_fuse.bench.compiled import cases_of
from trt_fuse.builder.kernels.loading import load_kernels
from trt_fuse.errors import InputError


def choose_cases(words: str, files: Sequence[Path], warn: Callable[[str], None]) -> list[Case]:
    """Returns the cases whose labels contain `words`, in which commas separate alternatives.

    Users' kernels are always candidates. Ours are too, unless `files` are given.
    """
    kernels = load_kernels(files)
    theirs = [case for kernel in kernels for case in cases_of(kernel)]
    ours = [] if files else CASES
    cases = [*ours, *theirs]
    for kernel in (kernel for kernel in kernels if not kernel.examples):
        lack = f"{kernel.place}: {kernel.name} has no inputs to be timed on. Give it `examples`."
        if not cases:
            raise InputError(lack)
        warn(lack)

    alternatives = [text for text in words.split(",") if text.strip()] or [""]
    for text in alternatives:
        if not any(_matches(case.label, text) for case in cases):
            raise InputError(f"No case is named {text!r}. They look like {cases[0].label!r}.")

    def is_named(case: Case) -> bool:
        return any(_matches(case.label, text) for text in alternatives)

    for case in filter(is_named, theirs):
        case.plugin(case.specs)  # a mistake shows at once, and with no GPU
    return list(filter(is_named, cases))


def _matches(label: str, text: str) -> bool:
    """Whether `label` has every word. A last space counts, so "softmax " names just that op."""
    words = text.split()
    if text.endswith(" "):
        words[-1] += " "
    return all(word in label for word in words)

"""Which cases a run of the kernel benchmark has."""

from collections.abc import Callable, Sequence
from pathlib import Path

from trt_fuse.bench.cases import CASES, Case
from trt_fuse.bench.compiled import cases_of
from trt_fuse.bench.pointwise_cases import POINTWISE_CASES
from trt_fuse.bench.product_cases import PRODUCT_CASES
from trt_fuse.builder.kernels.loading import load_kernels
from trt_fuse.errors import InputError


def choose_cases(words: str, files: Sequence[Path], warn: Callable[[str], None]) -> list[Case]:
    """Those of users' kernels, and ours too unless `files` are named, whose labels hold `words`.

    Commas separate alternatives.
    """
    kernels = load_kernels(files)
    theirs = [case for kernel in kernels for case in cases_of(kernel)]
    ours = [] if files else [*CASES, *POINTWISE_CASES, *PRODUCT_CASES]
    cases = [*ours, *theirs]
    for kernel in (kernel for kernel in kernels if not kernel.examples):
        lack = f"{kernel.place}: {kernel.name} has no inputs to be timed on. Give it `examples`."
        if not cases:
            raise InputError(lack)
        warn(lack)

    alternatives = [text for text in words.split(",") if text.strip()] or [""]
    for text in alternatives:
        if not any(_holds(case.label, text) for case in cases):
            raise InputError(f"No case is named {text!r}. They look like {cases[0].label!r}.")

    def is_named(case: Case) -> bool:
        return any(_holds(case.label, text) for text in alternatives)

    for case in filter(is_named, theirs):
        case.plugin(case.specs)  # a mistake shows at once, and with no GPU
    return list(filter(is_named, cases))


def _holds(label: str, text: str) -> bool:
    """A space at the end counts, so that "softmax " leaves softmax_cross_entropy out."""
    words = text.split()
    if text.endswith(" "):
        words[-1] += " "
    return all(word in label for word in words)

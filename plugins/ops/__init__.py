"""The spec of each op in ops.txt. Every other list of ops follows from this one."""

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trt_fuse.plugins.spec import Array, OpSpec

_LINES = Path(__file__).with_name("ops.txt").read_text().splitlines()
_NAMES = [line.split()[0] for line in _LINES if line[:1].isalpha()]

SPECS: dict[str, OpSpec] = {
    name: importlib.import_module(f"{__name__}.{name}.spec").SPEC for name in _NAMES
}
BY_PLUGIN = {spec.plugin: spec for spec in SPECS.values()}


def evaluate(plugin: str, attributes: Mapping[str, Any], inputs: Sequence[Array]) -> list[Array]:
    """Computes a plugin's outputs with its float64 reference."""
    return BY_PLUGIN[plugin].evaluate(attributes, inputs)

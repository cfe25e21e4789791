"""What the families' ControlNets have in common."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from trt_fuse.errors import InputError
from trt_fuse.models.diffusion.parts.base import Part

if TYPE_CHECKING:
    from torch.nn import Module

    from trt_fuse.models.diffusion.source import Source
    from trt_fuse.models.diffusion.stand_ins import StandIn

COMPONENT = "controlnet"  # the pipeline's attribute, for one ControlNet or several
NAME = re.compile(rf"{COMPONENT}(_[0-9]+)?")


def controlnet_name(index: int) -> str:
    """Names an engine as diffusers names the folders of a pipeline's ControlNets."""
    return f"{COMPONENT}_{index}" if index else COMPONENT


def same_graph(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two configs agree on what reaches an engine. Pooling is done outside it."""
    keys = {key for key in first if key in second and not key.startswith("_")}
    keys.discard("global_pool_conditions")
    return all(json.dumps(first[key]) == json.dumps(second[key]) for key in keys)


class ControlNet(Part):
    """Its engine gives the residuals at a scale of 1, and `forward` scales them.

    It is checked on the denoiser's inputs, and on made-up ones for those that only it has.
    """

    def require_equal(self, source: Source, what: str, own: object, wanted: object) -> None:
        if own != wanted:
            raise InputError(
                f"The ControlNet {source.controlnets[self.name].name} doesn't fit this pipeline: "
                f"it has {own} for {what}, and the pipeline has {wanted}. Pass one that was "
                "trained for this model."
            )

    def install(self, stand_in: StandIn, original: Any | None) -> Module:
        """Returns an empty model of the ControlNet's own class, which pipelines test for."""
        shell: Module = copy.copy(stand_in.skeleton)
        shell._modules = {"stand_in": stand_in}
        for name in ("forward", "set_attn_processor", "load_lora_adapter"):
            vars(shell)[name] = getattr(stand_in, name)
        return shell

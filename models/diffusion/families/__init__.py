"""The families of pipelines. To add one, write a file here and list it below."""

from trt_fuse.models.diffusion.families.flux import Flux
from trt_fuse.models.diffusion.families.qwen_image import QwenImage
from trt_fuse.models.diffusion.families.sd3 import Sd3
from trt_fuse.models.diffusion.families.stable_diffusion import StableDiffusion
from trt_fuse.models.diffusion.families.wan import Wan
from trt_fuse.models.diffusion.parts.base import Family

# The family of ONNX folders, and of a pipeline.json that names none.
DEFAULT_FAMILY = StableDiffusion()

FAMILIES: dict[str, Family] = {
    family.name: family for family in (DEFAULT_FAMILY, Flux(), Sd3(), Wan(), QwenImage())
}

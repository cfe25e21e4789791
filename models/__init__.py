"""Small sample models with seeded random weights. They need no PyTorch and no download."""

from trt_fuse.models.samples.language_model import language_model
from trt_fuse.models.samples.unet import unet

__all__ = ["language_model", "unet"]

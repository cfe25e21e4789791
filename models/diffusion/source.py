"""Finds or downloads a pipeline's folder, and reads the sizes in its configs."""

import importlib.util
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trt_fuse.builder.common.child import Progress, run_in_child
from trt_fuse.errors import InputError
from trt_fuse.install import install_command

TEXT_ENCODERS = ("text_encoder", "text_encoder_2")
UNET, VAE_DECODER = "unet", "vae_decoder"
PARTS = (*TEXT_ENCODERS, UNET, VAE_DECODER)

_CLIP = ("CLIPTextModel", "CLIPTextModelWithProjection")
_CLASSES = {
    **dict.fromkeys(TEXT_ENCODERS, _CLIP),
    UNET: ("UNet2DConditionModel",),
    "vae": ("AutoencoderKL",),
}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SUPPORTED = "Pass a pipeline of Stable Diffusion 1.5, 2 or XL."


@dataclass(frozen=True)
class Source:
    """A pipeline's folder. Values default to SD 1.5's, since some exports have no configs."""

    folder: Path
    is_onnx: bool
    parts: tuple[str, ...]

    def onnx_file(self, part: str) -> Path:
        return self.folder / part / "model.onnx"

    def config(self, part: str) -> dict[str, Any]:
        folders = [part, "vae"] if part == VAE_DECODER else [part]
        paths = (self.folder / folder / "config.json" for folder in folders)
        return next((read_json(path) for path in paths if path.is_file()), {})

    def number(self, part: str, key: str, default: int) -> int:
        return self._positive(self.config(part).get(key, default), f"{key} of {part}")

    @property
    def pixels_per_latent(self) -> int:
        return self._downscaling(VAE_DECODER)

    @property
    def size_step(self) -> int:
        """What height and width must be multiples of, for the UNet to halve them exactly."""
        return self.pixels_per_latent * self._downscaling(UNET)

    @property
    def native_size(self) -> tuple[int, int]:
        size = self.config(UNET).get("sample_size") or 64
        sides = size if isinstance(size, list) and len(size) == 2 else [size, size]
        height, width = (self._positive(side, "sample_size of unet") for side in sides)
        return height * self.pixels_per_latent, width * self.pixels_per_latent

    @property
    def tokens(self) -> int:
        for name in ("tokenizer", "tokenizer_2"):
            if (path := self.folder / name / "tokenizer_config.json").is_file():
                length = read_json(path).get("model_max_length", 77)
                return self._positive(length, f"model_max_length of {name}")
        return 77

    @property
    def vae_overflows_fp16(self) -> bool:
        """Every VAE has force_upcast on by default, but diffusers honours it only for SDXL."""
        is_xl = "text_encoder_2" in self.parts
        return is_xl and bool(self.config(VAE_DECODER).get("force_upcast", True))

    def _downscaling(self, part: str) -> int:
        blocks = self.config(part).get("block_out_channels", [0] * 4)
        levels = len(blocks) if isinstance(blocks, list) else blocks
        return 1 << (self._positive(levels, f"block_out_channels of {part}") - 1)

    def _positive(self, value: object, what: str) -> int:
        if type(value) is not int or not 0 < value < 1 << 16:
            raise InputError(f"In {self.folder}, {what} is {value!r}. {_SUPPORTED}")
        return value


def find_source(name: str | Path, variant: str | None, progress: Progress) -> Source:
    try:
        return _source_at(name, variant, progress)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the folder.") from error


def _source_at(name: str | Path, variant: str | None, progress: Progress) -> Source:
    folder = Path(name)
    if not folder.exists() and _HUB_NAME.fullmatch(str(name)):
        require_diffusers(f"There is no folder {name}, and to download it from the hub")
        progress(f"Downloading {name}", None)
        folder = run_in_child(_Download(str(name), variant))
    if not folder.is_dir():
        raise InputError(f"There is no folder {name}. Pass a pipeline's folder or its hub name.")
    # SDXL's repository holds both kinds. Our own export is the one that has been tested.
    if any(path.suffix in (".safetensors", ".bin") for path in (folder / UNET).glob("*")):
        require_utf8(folder)
        source = Source(folder, is_onnx=False, parts=_parts_with_weights(folder))
        require_diffusers(f"{folder} holds PyTorch weights, and to export them")
        return source
    parts = tuple(part for part in PARTS if (folder / part / "model.onnx").is_file())
    if not {UNET, VAE_DECODER} < set(parts):
        raise InputError(
            f"{folder} holds neither weights in unet/, nor a model.onnx in each of unet/, "
            f"vae_decoder/ and text_encoder/. {_SUPPORTED}"
        )
    return Source(folder, is_onnx=True, parts=parts)


def require_utf8(folder: Path) -> None:
    """Refuses a folder that safetensors couldn't read, or PyTorch's exporter write to."""
    if str(folder).encode(errors="replace").decode() != str(folder):
        raise InputError(
            f"PyTorch can't use {folder}, because that path is not UTF-8. Rename or move it."
        )


def require_diffusers(purpose: str) -> None:
    for module in ("torch", "diffusers", "transformers"):
        if importlib.util.find_spec(module) is None:
            raise InputError(f"{purpose}, {module} is needed: {install_command('diffusion')}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the folder.") from error
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise InputError(f"{path} is not a JSON object. Restore the file.")
    return value


def _parts_with_weights(folder: Path) -> tuple[str, ...]:
    index = read_json(folder / "model_index.json")
    parts = []
    for name, classes in _CLASSES.items():
        entry = index.get(name)
        found = entry[-1] if isinstance(entry, list) and entry else entry
        if found is None and name in TEXT_ENCODERS:
            continue
        if found not in classes:
            raise InputError(f"In {folder}, {name} is {found}, not {classes[0]}. {_SUPPORTED}")
        read_json(folder / name / "config.json")
        parts.append(VAE_DECODER if name == "vae" else name)
    if parts[0] not in TEXT_ENCODERS:
        raise InputError(f"{folder} has no text encoder. {_SUPPORTED}")
    return tuple(parts)


@dataclass(frozen=True)
class _Download:
    name: str
    variant: str | None

    def __call__(self, progress: Progress) -> Path:
        from diffusers import DiffusionPipeline

        try:
            folder = DiffusionPipeline.download(
                self.name, variant=self.variant, safety_checker=None
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"There is no folder {self.name}, and it can't be had from the hub: {error}"
            ) from None
        return Path(folder)

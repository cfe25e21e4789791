"""Exports one part of a pipeline to ONNX in FP32, with Optimum's input and output names."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from trt_fuse.errors import InputError
from trt_fuse.models.diffusion.fingerprint import Fingerprint, fingerprint_of
from trt_fuse.models.diffusion.source import UNET, VAE_DECODER, Source, read_json

_OPSET = 17  # the first with LayerNormalization
_BATCH = {0: "batch"}
_LATENT = {0: "batch", 2: "height", 3: "width"}


@dataclass(frozen=True)
class _Signature:
    call: Callable[..., Any]  # takes the inputs by name, and returns the outputs in order
    inputs: dict[str, tuple[torch.Tensor, dict[int, str]]]  # an example, and its dynamic axes
    outputs: dict[str, dict[int, str]]


class _Traced(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, signature: _Signature) -> None:
        super().__init__()
        self.model, self.signature = model, signature

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.signature.call(**dict(zip(self.signature.inputs, tensors, strict=True)))


def export_part(source: Source, part: str, variant: str | None, target: Path) -> Fingerprint:
    """Writes the part to `target`, with external data if it is over 2 GB."""
    model = _load(source, part, variant)
    signature = {UNET: _unet, VAE_DECODER: _vae_decoder}.get(part, _text_encoder)(model, source)
    with torch.no_grad():
        # This exporter keeps the batch dynamic down to 1, and needs no further package.
        torch.onnx.export(
            _Traced(model, signature).eval(),
            tuple(example for example, _ in signature.inputs.values()),
            str(target),
            dynamo=False,
            opset_version=_OPSET,
            input_names=list(signature.inputs),
            output_names=list(signature.outputs),
            dynamic_axes={n: axes for n, (_, axes) in signature.inputs.items()} | signature.outputs,
        )
    return fingerprint_of(model)


def _load(source: Source, part: str, variant: str | None) -> Any:
    name = "vae" if part == VAE_DECODER else part
    class_name = read_json(source.folder / "model_index.json")[name][-1]
    model_class = getattr(diffusers if part in (UNET, VAE_DECODER) else transformers, class_name)
    try:
        model, report = model_class.from_pretrained(
            source.folder / name, variant=variant, local_files_only=True, output_loading_info=True
        )
    except MemoryError:
        raise
    except Exception as error:  # each file format has errors of its own
        raise InputError(
            f"Cannot load {source.folder / name}: {error}\n"
            "Restore its files. For weights named *.fp16.safetensors, pass --variant fp16."
        ) from None
    if missing := sorted(report["missing_keys"]):  # they would be left random
        raise InputError(f"{source.folder / name} lacks weights, such as {missing[0]}. Restore it.")
    return model.float().eval()


def _text_encoder(model: Any, source: Source) -> _Signature:
    """Makes every hidden state an output, since SDXL and clip_skip read earlier ones."""
    names = ["last_hidden_state"] + ["text_embeds"] * hasattr(model, "text_projection")
    states = [f"hidden_states.{index}" for index in range(model.config.num_hidden_layers + 1)]

    def call(input_ids: torch.Tensor) -> Any:
        result = model(input_ids, output_hidden_states=True)
        return (*(result[name] for name in names), *result.hidden_states)

    ids = torch.zeros(2, source.tokens, dtype=torch.int64)
    return _Signature(call, {"input_ids": (ids, _BATCH)}, dict.fromkeys(names + states, _BATCH))


def _unet(model: Any, source: Source) -> _Signature:
    config = model.config
    has_other_inputs = model.class_embedding is not None or config.encoder_hid_dim is not None
    if has_other_inputs or config.addition_embed_type not in (None, "text_time"):
        raise InputError(
            f"The UNet of {source.folder} takes class labels or image embeddings, which its "
            "engine would not. Pass a pipeline of Stable Diffusion 1.5, 2 or XL."
        )
    side = 2 * source.size_step // source.pixels_per_latent
    width = config.cross_attention_dim
    width = width if isinstance(width, int) else width[0]
    inputs = {
        "sample": (torch.zeros(2, config.in_channels, side, side), _LATENT),
        "timestep": (torch.ones(2), _BATCH),  # floats: some schedulers step between integers
        "encoder_hidden_states": (torch.zeros(2, source.tokens, width), _BATCH),
    }
    if config.addition_embed_type:
        pooled = source.number("text_encoder_2", "projection_dim", 1280)
        ids = (model.add_embedding.linear_1.in_features - pooled) // config.addition_time_embed_dim
        inputs["text_embeds"] = (torch.zeros(2, pooled), _BATCH)
        inputs["time_ids"] = (torch.zeros(2, ids), _BATCH)
    if config.time_cond_proj_dim:
        inputs["timestep_cond"] = (torch.zeros(2, config.time_cond_proj_dim), _BATCH)

    def call(**tensors: torch.Tensor) -> Any:
        added = {name: tensors.pop(name) for name in ("text_embeds", "time_ids") if name in tensors}
        return model(**tensors, added_cond_kwargs=added or None).sample

    return _Signature(call, inputs, {"out_sample": _LATENT})


def _vae_decoder(model: Any, source: Source) -> _Signature:
    latent = torch.zeros(1, model.config.latent_channels, 8, 8)
    return _Signature(
        lambda latent_sample: model.decode(latent_sample).sample,
        {"latent_sample": (latent, _LATENT)},
        {"sample": {0: "batch", 2: "image_height", 3: "image_width"}},
    )

"""Drop-in replacements for a diffusers pipeline's modules, which run engines."""

import copy
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.clip.modeling_clip import CLIPTextModelOutput

from trt_fuse.builder.runtime.engine import Engine
from trt_fuse.errors import InputError, TrtFuseError


class _StandIn(torch.nn.Module):
    def __init__(self, part: str, engine: Engine, original: Any) -> None:
        super().__init__()
        self.part, self.engine, self.config = part, engine, original.config
        # Follows `.to()`. Pipelines take their device and type from their modules' parameters.
        empty = torch.empty(0, dtype=original.dtype, device=original.device)
        self.anchor = torch.nn.Parameter(empty, requires_grad=False)
        self._inputs: dict[str, torch.Tensor] = {}

    @property
    def dtype(self) -> torch.dtype:
        return self.anchor.dtype

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    def _run(self, tensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Runs the engine. Refuses an input that it lacks: dropping one would alter the image."""
        given = {name: value for name, value in tensors.items() if value is not None}
        if unknown := sorted(given.keys() - self.engine.inputs.keys()):
            raise InputError(
                f"The engine for {self.part} doesn't take {', '.join(unknown)}. "
                "Leave that out, or use a pipeline without engines."
            )
        outputs = self.engine.run(
            {name: self._buffered(name, value) for name, value in given.items()}
        )
        return {name: torch.as_tensor(array).to(self.anchor) for name, array in outputs.items()}

    def _buffered(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Copies an input into a reused buffer, so that the engine can replay its CUDA graph."""
        buffer = self._inputs.get(name)
        if buffer is None or (buffer.shape, buffer.device) != (tensor.shape, self.device):
            dtype = getattr(torch, self.engine.inputs[name].dtype.name)
            with torch.inference_mode(False):  # or it could be written only in that mode
                buffer = torch.empty(tensor.shape, dtype=dtype, device=self.device)
            self._inputs[name] = buffer
        return buffer.copy_(tensor.detach())

    def _run_in_batches(self, name: str, tensor: torch.Tensor, **others: Any) -> dict[str, Any]:
        size = self.engine.inputs[name].max_shape[0]
        results = [self._run({name: batch, **others}) for batch in tensor.split(size)]
        return {key: torch.cat([result[key] for result in results]) for key in results[0]}

    def _single_output(self, outputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        if len(outputs) != 1:
            raise InputError(f"The engine for {self.part} must have one output. Export it again.")
        return next(iter(outputs.values()))


class TextEncoder(_StandIn):
    def __init__(self, part: str, engine: Engine, original: Any) -> None:
        super().__init__(part, engine, original)
        self._projects = hasattr(original, "text_projection")
        self._states = [f"hidden_states.{i}" for i in range(self.config.num_hidden_layers + 1)]
        # For clip_skip, which applies this norm to an earlier state.
        self.final_layer_norm = getattr(original, "text_model", original).final_layer_norm
        self.text_model = SimpleNamespace(final_layer_norm=self.final_layer_norm)

    def forward(
        self, input_ids: torch.Tensor, *, output_hidden_states: bool = False, **others: Any
    ) -> Any:
        names = ["last_hidden_state"] + ["text_embeds"] * self._projects
        states = self._states if output_hidden_states else []
        if missing := [name for name in names + states if name not in self.engine.outputs]:
            raise InputError(
                f"The engine for {self.part} has no output {missing[0]!r}. Export the model with "
                "it, or build the engines from PyTorch weights."
            )
        # TensorRT reads zeros for an index that is out of range.
        if int(input_ids.max()) >= self.config.vocab_size:
            raise InputError(
                f"The prompt has a token that the engine for {self.part} lacks. "
                "Save the pipeline with its added tokens, and build the engines from that."
            )
        outputs = self._run_in_batches("input_ids", input_ids, **others)
        return (CLIPTextModelOutput if self._projects else BaseModelOutput)(
            **{name: outputs[name] for name in names},
            hidden_states=tuple(outputs[name] for name in states) or None,
        )


class UNet(_StandIn):
    def __init__(self, part: str, engine: Engine, original: Any) -> None:
        super().__init__(part, engine, original)
        if hasattr(original, "add_embedding"):  # SDXL's pipeline checks its width
            width = original.add_embedding.linear_1.in_features
            self.add_embedding = SimpleNamespace(linear_1=SimpleNamespace(in_features=width))

    def forward(
        self,
        sample: torch.Tensor,
        timestep: Any,
        encoder_hidden_states: torch.Tensor,
        *,
        added_cond_kwargs: Mapping[str, Any] | None = None,
        cross_attention_kwargs: Mapping[str, Any] | None = None,
        return_dict: bool = True,
        **others: Any,
    ) -> Any:
        step = 2 ** (len(self.config.block_out_channels) - 1)
        if any(side % step for side in sample.shape[2:]):
            raise InputError(
                f"The latents are {sample.shape[2]} by {sample.shape[3]}, and the engine takes "
                f"multiples of {step}. Choose another height or width."
            )
        tensors = {
            "sample": sample,
            "timestep": self._timesteps(torch.as_tensor(timestep), len(sample)),
            "encoder_hidden_states": encoder_hidden_states,
            "cross_attention_kwargs": cross_attention_kwargs or None,
            **(added_cond_kwargs or {}),
            **others,
        }
        noise = self._single_output(self._run(tensors))
        return UNet2DConditionOutput(sample=noise) if return_dict else (noise,)

    def _timesteps(self, timestep: torch.Tensor, batch: int) -> torch.Tensor:
        """Shapes the timestep as the export wants it: a scalar, one value or one per sample."""
        wanted = self.engine.inputs["timestep"]
        if wanted.dtype.kind == "i" and timestep.is_floating_point() and timestep.frac().any():
            raise InputError(
                f"The UNet's engine takes whole timesteps, and the scheduler gave {timestep}. "
                "Use another scheduler, or export the UNet with a float timestep."
            )
        if wanted.max_shape in ((), (1,)) and timestep.numel() == 1:
            return timestep.reshape(wanted.max_shape)
        return timestep.expand(batch)


class VaeDecoder(_StandIn):
    def forward(self, latents: torch.Tensor) -> torch.Tensor:
        image = self._single_output(self._run_in_batches("latent_sample", latents))
        if not image.isfinite().all():  # diffusers would make a black image of it
            culprit = "the VAE" if latents.isfinite().all() else "the UNet or a text encoder"
            raise TrtFuseError(
                f"The image is not finite: {culprit} overflowed. "
                "Build the engines from FP32 models, with --precision bf16 or with none."
            )
        return image


def vae_with_engine(part: str, engine: Engine, original: Any) -> Any:
    """Returns a shallow copy of the VAE that decodes with the engine and keeps the encoder."""
    vae = copy.copy(original)
    vae._modules = original._modules.copy()
    vae.decoder = VaeDecoder(part, engine, original)
    # The engine includes this convolution, but SDXL's pipeline asks its parameters for a type.
    vae.post_quant_conv = torch.nn.Identity()
    vae.post_quant_conv.anchor = vae.decoder.anchor
    return vae

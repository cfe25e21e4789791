"""Gives each worker a GPU of its own: builds that share one mistime their tactics."""

from collections.abc import Sequence

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"


def visible_gpu_models() -> list[str]:
    """By CUDA's ordinal."""
    from cuda.core import Device

    return [device.name for device in Device.get_all_devices()]


def gpu_environments(models: Sequence[str], visible_devices: str | None) -> list[dict[str, str]]:
    """For each GPU like the first, the variables that show a worker only that GPU.

    An engine suits one model of GPU, and a single build would be for the first. `models` are those
    that CUDA lists under `visible_devices`, whose entries are therefore in the same order.
    """
    names = map(str, range(len(models))) if visible_devices is None else visible_devices.split(",")
    return [
        {VISIBLE_DEVICES: name.strip()}
        for name, model in zip(names, models, strict=False)  # CUDA stops at an invalid entry
        if model == models[0]
    ]

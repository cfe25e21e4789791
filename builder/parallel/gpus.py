"""Gives each worker a GPU of its own: builds that share one distort their timings."""

from collections.abc import Sequence

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"


def visible_gpu_models() -> list[str]:
    """Returns the names of the visible GPUs, in CUDA's order."""
    from cuda.core import Device

    return [device.name for device in Device.get_all_devices()]


def gpu_environments(models: Sequence[str], visible_devices: str | None) -> list[dict[str, str]]:
    """Returns an environment for each GPU of the same model as the first, showing only that GPU.

    An engine is for one GPU model, and a single build would use the first GPU. `models` must be in
    the order of `visible_devices`.
    """
    names = map(str, range(len(models))) if visible_devices is None else visible_devices.split(",")
    return [
        {VISIBLE_DEVICES: name.strip()}
        for name, model in zip(names, models, strict=False)  # CUDA stops at an invalid entry
        if model == models[0]
    ]

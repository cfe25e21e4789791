"""Turns the inputs that a pipeline gave a part into the `--inputs` of its build."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from trt_fuse.builder.common.profile import Profile
from trt_fuse.builder.common.shapes import Shapes
from trt_fuse.builder.common.signature import Tensors
from trt_fuse.models.diffusion.sizes import Input


def write_check_inputs(
    recorded: Sequence[Tensors], declared: Mapping[str, Input], profile: Profile, path: Path
) -> None:
    """Writes a feed for each of the profile's opt, min and max shapes, from successive calls."""
    from polygraphy.json import to_json  # late, since importing Polygraphy picks its TensorRT

    random, feeds = np.random.default_rng(0), []
    for index, shapes in enumerate(profile.distinct().values()):
        made_up = {
            name: make(random, shape).astype(declared[name].dtype or "float32")
            for name, shape in shapes.items()
            if (make := declared[name].made_up)
        }
        real = {name: shape for name, shape in shapes.items() if name not in made_up}
        feeds.append({**resized(recorded[index % len(recorded)], real), **made_up})
    path.write_text(to_json(feeds))


def resized(feed: Tensors, shapes: Shapes) -> Tensors:
    """Repeats or crops each axis. The pipeline ran at a small size, to be quick on a CPU."""

    def indices(name: str) -> list[np.ndarray]:
        return [
            np.arange(new) % old for new, old in zip(shapes[name], feed[name].shape, strict=True)
        ]

    return {name: feed[name][np.ix_(*indices(name))] for name in shapes}

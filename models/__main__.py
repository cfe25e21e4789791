"""`python -m trt_fuse.models`: writes a sample model to a file."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from trt_fuse.errors import InputError, TrtFuseError
from trt_fuse.graph_passes.io.model_io import Model, save_model
from trt_fuse.models import language_model, unet


class _Sample(StrEnum):
    UNET = "unet"
    LANGUAGE_MODEL = "language-model"


_BUILDERS = {_Sample.UNET: unet, _Sample.LANGUAGE_MODEL: language_model}


def _write(
    model: Annotated[_Sample, typer.Argument(help="Which model.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The ONNX file to write.")],
    dynamic: Annotated[
        bool, typer.Option("--dynamic", help="Leave the batch, image and sequence sizes open.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the random weights.")] = 0,
) -> None:
    """Write a small sample model with random weights."""
    try:
        save_model(Model(_BUILDERS[model](dynamic=dynamic, seed=seed), output.parent), output)
    except TrtFuseError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    typer.echo(f"Wrote {output}")


if __name__ == "__main__":
    typer.run(_write)

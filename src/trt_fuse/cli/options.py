"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated, overload

import typer

Model = Annotated[Path, typer.Argument(help="An ONNX model.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The model to write.")]
Fusions = Annotated[
    list[str] | None, typer.Option(metavar="all|none|a,b", help="The fusions to apply, if not all.")
]
MinShapes = Annotated[
    list[str] | None, typer.Option(metavar="SHAPES", help="The smallest shapes, if not the opt.")
]
OptShapes = Annotated[
    list[str] | None,
    typer.Option(
        metavar="SHAPES", help="The usual shapes: x:2x4x64x64,t:2 or x:[2,4,64,64],t:[2]."
    ),
]
MaxShapes = Annotated[
    list[str] | None, typer.Option(metavar="SHAPES", help="The largest shapes, if not the opt.")
]
Inputs = Annotated[Path | None, typer.Option(help="Your own inputs (.npz or Polygraphy JSON).")]
Rtol = Annotated[float | None, typer.Option(help="Relative tolerance, if not the type's own.")]
Atol = Annotated[
    float | None, typer.Option(help="Absolute tolerance, if not rtol times the scale.")
]
Backend = Annotated[str, typer.Option(metavar="auto|tensorrt|rtx", help="Which TensorRT builds.")]
Precision = Annotated[
    str | None, typer.Option(metavar="fp16|bf16", help="Convert an FP32 model before fusing it.")
]
Outputs = Annotated[
    list[str] | None, typer.Option(metavar="a,b", help="Keep only these of the model's outputs.")
]
BuildFusions = Annotated[
    list[str] | None,
    typer.Option(
        metavar="auto|all|none|a,b",
        help="The fusions. auto, the default, keeps those that prove faster.",
    ),
]
MaxBuilds = Annotated[
    int, typer.Option(help="How many engines --fusions auto may build, the stock one included.")
]
TimingCache = Annotated[
    Path | None, typer.Option(help="Reuse the tactic timings in this file, and add to them.")
]
TritonRepo = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Also add each engine to this Triton model repository."),
]
NoCheck = Annotated[bool, typer.Option("--no-check", help="Skip all three checks.")]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Neither read nor fill the cache.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show TensorRT's whole log.")]
Kernels = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="A Python file of your own kernels. Repeat it for more."),
]
Jobs = Annotated[
    int | None, typer.Option("--jobs", "-j", metavar="N", help="How many builds may run at once.")
]
Ray = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Build on this Ray cluster: [ray://]HOST:PORT or auto."),
]


@overload
def joined(values: list[str] | None) -> str | None: ...
@overload
def joined(values: list[str] | None, default: str) -> str: ...
def joined(values: list[str] | None, default: str | None = None) -> str | None:
    """Joins the values of a repeated option, as if they had been given with commas."""
    return ",".join(values) if values else default

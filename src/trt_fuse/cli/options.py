"""The flags that several commands share. Those of `BuildOptions` are made from its declaration."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from trt_fuse.builder.options import DEFAULTS, OPTIONS

Model = Annotated[Path, typer.Argument(help="An ONNX model.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The model to write.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show TensorRT's whole log.")]
Jobs = Annotated[
    int | None, typer.Option("--jobs", "-j", metavar="N", help="How many builds may run at once.")
]
Ray = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Build on this Ray cluster: [ray://]HOST:PORT or auto."),
]

FUSIONS_WITHOUT_AUTO = {"metavar": "all|none|a,b", "help": "The fusions to apply, if not all."}

_Command = Callable[..., None]


def with_flags(names: type, **wording: dict[str, str]) -> Callable[[_Command], _Command]:
    """Replaces a command's parameter `keywords` with a flag for each key of the TypedDict `names`.

    The command gets those that the user gave, as keywords for the API. `wording` replaces an
    option's help or metavar.
    """
    taken = [name for name in OPTIONS if name in names.__annotations__]

    def decorate(command: _Command) -> _Command:
        parameters = []
        for own in inspect.signature(command, eval_str=True).parameters.values():
            if own.name == "keywords":
                parameters += [_parameter(name, wording.get(name, {})) for name in taken]
            else:
                parameters.append(own)

        @functools.wraps(command)
        def run(**given: Any) -> None:
            values = {name: _keyword(name, given.pop(name)) for name in taken}
            command(keywords={k: v for k, v in values.items() if v is not None}, **given)

        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _parameter(name: str, wording: dict[str, str]) -> inspect.Parameter:
    option, default = OPTIONS[name], DEFAULTS[name]
    kind = list[str] if option.is_list else option.flag_type
    if kind is bool:
        default = False
    elif kind not in (str, int):
        default = None
    text: dict[str, Any] = {"help": option.help, "metavar": option.metavar, **wording}
    annotation = Annotated[kind | None, typer.Option(option.flag, **text)]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _keyword(name: str, value: Any) -> Any:
    """Returns a flag's value as the API takes it, or None if the flag wasn't given."""
    if OPTIONS[name].flag_type is bool:
        return not DEFAULTS[name] if value else None
    if isinstance(value, list) and OPTIONS[name].is_list:
        return ",".join(value) if value else None
    return value

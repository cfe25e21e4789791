"""What `fuse` notes in a model's metadata, so that a later `build` or `check` knows it.

The written model can't show that a repair assumed certain shapes, or that its conversion failed
the comparison with FP32: the original is gone by then.
"""

import json
from collections.abc import Sequence

import onnx

from trt_fuse.builder.common.check_result import Check, CheckError
from trt_fuse.builder.common.profile import Profile, envelope
from trt_fuse.builder.common.shapes import parse_shapes, spell_shapes
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.repairs.profile_shapes import fix_input_sizes
from trt_fuse.graph_passes.report import Repair

_SHAPES = "trt_fuse.repaired_for_shapes"
_FAILED = "trt_fuse.conversion_failed"
_UNCHECKED = "trt_fuse.conversion_not_checked"


def note_profile(
    model: onnx.ModelProto, profiles: Sequence[Profile], needing_it: Sequence[Repair]
) -> tuple[str, ...]:
    """Ties a model to the profiles if any repair relies on them. Returns the warning to give.

    The input sizes that the profile fixes are declared, and the range of the others is noted.
    """
    if not needing_it:
        return ()
    profile = envelope(profiles)
    fix_input_sizes(model.graph, (profile.min, profile.max))
    _note(model, _SHAPES, json.dumps({"min": profile.min, "max": profile.max}))
    return (
        f"The repair of node {needing_it[0].node!r} holds only for the given shapes ({profile}). "
        "The written model declares the sizes that they fix, and `build` refuses it for others.",
    )


def require_repaired_for(model: onnx.ModelProto, profile: Profile) -> None:
    """Refuses a profile that reaches beyond the one that `fuse` repaired the model for."""
    if (text := _notes(model).get(_SHAPES)) is None:
        return
    try:
        low, high = (parse_shapes(dict(json.loads(text)[end]), _SHAPES) for end in ("min", "max"))
        names = low.keys() & profile.opt.keys()  # --outputs may have dropped inputs
        allowed = Profile(low, low, high)
        if all(allowed.holds({n: end[n] for n in names}) for end in (profile.min, profile.max)):
            return
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The model's metadata {_SHAPES!r} doesn't fit its inputs. Pass the original model."
        ) from error
    raise InputError(
        f"`trt-fuse fuse` repaired this model for shapes from {spell_shapes(low)} to "
        f"{spell_shapes(high)}, and it may be wrong at others ({profile}). Pass shapes within "
        "that range, or the original model."
    )


def note_conversion(model: onnx.ModelProto, check: Check) -> tuple[str, ...]:
    """Notes a conversion's graph check unless it passed. Returns the warning to give."""
    if check.status == "passed":
        return ()
    _note(model, _FAILED if check.status == "failed" else _UNCHECKED, check.detail)
    if check.status == "failed":
        return (
            f"The converted model failed its check against FP32: {check.detail}. It was written "
            "all the same, but `build` and `check` will fail it.",
        )
    return (f"The converted model was not compared with FP32: {check.detail}.",)


def conversion_warnings(model: onnx.ModelProto) -> tuple[str, ...]:
    """Warns of a model that `fuse` converted and never found to agree with FP32."""
    notes = _notes(model)
    if _FAILED in notes:
        return (f"{_failure(notes[_FAILED])}.",)
    if _UNCHECKED in notes:
        return (
            "`trt-fuse fuse` converted this model without comparing it with FP32, and the checks "
            "here can't. To check the conversion, pass the FP32 model with --precision.",
        )
    return ()


def require_sound_conversion(model: onnx.ModelProto) -> None:
    """Fails the graph check of a model whose conversion failed it in `fuse`."""
    if (detail := _notes(model).get(_FAILED)) is not None:
        remedy = "Convert the FP32 model again, with another --precision, --inputs or --rtol"
        raise CheckError(graph_failure(f"{_failure(detail)}. {remedy}"))


def graph_failure(detail: str) -> list[Check]:
    """The three checks of a model whose graph check fails before anything is run."""
    skipped = "the graph check failed"
    others = [Check("sites", "not run", skipped), Check("engine", "not run", skipped)]
    return [Check("graph", "failed", detail), *others]


def _failure(detail: str) -> str:
    return f"`trt-fuse fuse` converted this model, and found that it differs from FP32: {detail}"


def _notes(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def _note(model: onnx.ModelProto, key: str, text: str) -> None:
    onnx.helper.set_model_props(model, _notes(model) | {key: text})

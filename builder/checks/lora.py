"""The part of the graph check that judges the LoRA branches."""

import dataclasses

from trt_fuse.builder.checks.baseline import Baseline, rerun_baseline
from trt_fuse.builder.checks.cases import Case
from trt_fuse.builder.checks.compare import ROUNDING, Comparison, Tolerance, counted
from trt_fuse.builder.checks.quantized import bypass_quantization
from trt_fuse.builder.checks.reference import EvaluationError, Evaluator
from trt_fuse.builder.common.check_result import Check
from trt_fuse.builder.common.lora_inputs import layout_of, without_factors
from trt_fuse.builder.common.signature import Tensors
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.lora.merged import factor_inputs, merge
from trt_fuse.graph_passes.lora.packing import pack, random_lora
from trt_fuse.graph_passes.precision.summaries import with_summaries

_RANK = 4


def check_lora(base: Model, branched: Model, baseline: Baseline, tolerance: Tolerance) -> Check:
    """Compares zero factors with `base`, and random ones with `base`'s weights merged with them.

    It uses the first inputs of `baseline`, and samples each layer's result beside the outputs.
    Every model is evaluated in FP32 and held to its tolerance: BF16's would hide a whole branch.
    """
    layout = layout_of(branched.proto)
    assert layout is not None
    if baseline.quantization:  # a branch reads what the layer's quantizer hasn't rounded
        base, branched = bypass_quantization(base), bypass_quantization(branched)
    feed = without_factors(baseline.cases[0].feed, layout)
    lora = random_lora(layout, min(_RANK, layout.max_rank))
    merged, layers = merge(base, lora)

    def run(model: Model, factors: Tensors) -> Tensors:
        observed, samples = with_summaries(model, layers, sampled=True)
        evaluate = Evaluator(
            observed, samples.values(), in_order=True, limit_loops=baseline.generated
        )
        results = evaluate(feed | factors)
        named = {f"layer {layers[n]!r} ({n})": results[sample] for n, sample in samples.items()}
        return named | {f"output {n!r}": results[n] for n in baseline.outputs}

    comparison = Comparison("graph", ROUNDING, tolerance)
    pairs = {
        "with zero LoRA factors": (base, {}, pack(layout)),
        "against merged LoRA weights": (merged, factor_inputs(lora), pack(layout, [lora])),
    }
    try:
        for label, (reference, own_factors, packed) in pairs.items():
            expected, actual = run(reference, own_factors), run(branched, packed)
            for what, values in expected.items():
                comparison.add(f"{label}, {what}", actual[what], values, "float32")
    except EvaluationError as error:
        comparison.fail(f"the LoRA branches can't be compared: {error}")
    return comparison.verdict(
        f"In {counted(len(layout.layers), 'LoRA layer')}, zero factors give the original, and "
        "random ones give merged weights"
    )


def base_baseline(
    baseline: Baseline, base: Model, branched: Model, probes: dict[str, str]
) -> Baseline:
    """Runs `base` on the inputs that `branched` was given, for the check of the repairs."""
    layout = layout_of(branched.proto)
    cases = [Case(case.label, without_factors(case.feed, layout), {}) for case in baseline.cases]
    return rerun_baseline(dataclasses.replace(baseline, cases=cases), base, probes)

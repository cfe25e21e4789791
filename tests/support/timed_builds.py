"""Lets the choice of an engine run on real TensorRT-RTX builds, with latencies that a test sets."""

import numpy as np

from support.builder_models import parse
from trt_fuse.builder import steps
from trt_fuse.builder.common.backends import Backend
from trt_fuse.builder.selection import space, timing

NORM, LOSS = "transpose_layernorm", "softmax_cross_entropy"


def norm_and_loss():
    return parse(
        """(float[2,12,3,5] x, float[10,7] logits, int64[10] labels)
        => (float[2,3,5,12] y, float[10] loss) {
            rows = Transpose<perm=[0,2,3,1]>(x)
            y = LayerNormalization(rows, gamma, gamma)
            loss = SoftmaxCrossEntropyLoss<reduction="none">(logits, labels)
        }""",
        gamma=np.linspace(1, 2, 12, dtype=np.float32),
    )


def inject_latencies(monkeypatch, latencies):
    """`latencies` maps fusions to milliseconds or an error. Returns each one's plan, once built.

    An opt-in fusion is tried only if it has a latency.
    """
    timed = {name for names in latencies for name in names}
    opt_in = [kind for kind in space._opt_in_kinds() if kind in timed]
    monkeypatch.setattr(space, "_opt_in_kinds", lambda: opt_in)
    real_build, plans, fusions_at = steps.build_plan, {}, {}

    def build_plan(backend, prepared, cache, plan, progress):
        built = real_build(backend, prepared, cache, plan, progress)
        plans[prepared.fusions], fusions_at[plan] = plan.read_bytes(), prepared.fusions
        return built

    def time_plans(backend, plan, reference, feed, allow_host_code):
        assert all(path.read_bytes() == plans[fusions_at[path]] for path in (plan, reference))
        assert len(list(plan.parent.glob("*.plan"))) <= 3
        own, other = (latencies[fusions_at[path]] for path in (plan, reference))
        if isinstance(own, Exception):
            raise own
        return ((own, other),) * 3

    monkeypatch.setattr(steps, "build_plan", build_plan)
    monkeypatch.setattr(timing, "time_plans", time_plans)
    monkeypatch.setattr(Backend, "compares_engines", True)
    return plans

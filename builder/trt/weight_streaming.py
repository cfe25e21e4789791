"""Sets how much of a plan's weights stays on the GPU."""

from typing import Any

from trt_fuse.errors import InputError, TrtFuseError

NOT_STREAMABLE = (
    "The engine has no weights that it can stream. Build it with --weight-streaming, "
    "or leave out the budget."
)


def set_weight_streaming_budget(engine: Any, budget: int | None) -> None:
    """Limits the bytes of weights on the GPU. For None, TensorRT fits them to the free memory.

    Call it before the ICudaEngine has an execution context.
    """
    streamable = engine.streamable_weights_size  # 0 unless it was built for streaming
    if not streamable:
        if budget is not None:
            raise InputError(NOT_STREAMABLE)
        return
    wanted = engine.get_weight_streaming_automatic_budget() if budget is None else budget
    engine.weight_streaming_budget_v2 = wanted = min(wanted, streamable)
    if engine.weight_streaming_budget_v2 != wanted:  # the property drops TensorRT's refusal
        raise TrtFuseError(
            f"TensorRT can't keep {wanted:,} bytes of weights on the GPU. "
            "Free some GPU memory, or pass a smaller weight-streaming budget."
        )

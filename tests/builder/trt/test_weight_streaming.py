"""Which budget an engine is given. No plan loads without a GPU, so this uses a stand-in."""

import pytest

from trt_fuse import InputError, TrtFuseError
from trt_fuse.builder.trt.weight_streaming import set_weight_streaming_budget


class StreamingEngine:
    """Like an ICudaEngine, keeps its old budget without a word if the new one doesn't fit."""

    def __init__(self, streamable, free):
        vars(self).update(streamable_weights_size=streamable, free=free)
        vars(self).update(weight_streaming_budget_v2=streamable)

    def get_weight_streaming_automatic_budget(self):
        return self.free // 2

    def __setattr__(self, name, budget):
        if budget <= self.free:
            vars(self)[name] = budget


@pytest.mark.parametrize(("asked", "given"), [(None, 600), (0, 0), (300, 300), (2**70, 1000)])
def test_the_budget_is_automatic_or_at_most_the_weights(asked, given):
    engine = StreamingEngine(streamable=1000, free=1200)
    set_weight_streaming_budget(engine, asked)
    assert engine.weight_streaming_budget_v2 == given


def test_a_budget_that_is_not_applied_is_an_error():
    with pytest.raises(TrtFuseError, match="can't keep 900 bytes"):
        set_weight_streaming_budget(StreamingEngine(streamable=1000, free=500), 900)
    with pytest.raises(InputError, match="no weights that it can stream"):
        set_weight_streaming_budget(StreamingEngine(streamable=0, free=500), 0)

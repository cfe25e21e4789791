"""Buffers, CUDA graphs and lifetime, on NumPy arrays."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver

from support.engine_feeds import assert_right, feed
from support.kernels import FLOATS
from trt_fuse import InputError
from trt_fuse.builder.runtime.cuda import Context
from trt_fuse.builder.runtime.plan import Input
from trt_fuse.plugins.gpu import current_gpu
from trt_fuse.plugins.harness.device_memory import checked

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("cuda_graphs", "executions"), [(True, 2), (False, 5)])
def test_repeated_runs_reuse_buffers_and_replay_a_graph(load, dtype, cuda_graphs, executions):
    engine, plan = load(dtype, cuda_graphs=cuda_graphs)
    feeds = [feed(seed, dtype=dtype) for seed in range(5)]
    results = [engine.run(inputs) for inputs in feeds]
    for outputs, inputs in zip(results, feeds, strict=True):  # no run overwrote an earlier result
        assert_right(outputs, inputs)
    assert plan.executions == [plan.executions[0]] * executions


def test_engines_share_scratch_memory_that_grows_and_goes_with_the_last_of_them(load):
    (small, small_plan), (large, large_plan) = (load(shared_scratch=True) for _ in range(2))
    large_plan.scratch_bytes = 64 << 20
    for seed, engine in enumerate([small] * 3 + [large, small] * 3):
        inputs = feed(seed)
        assert_right(engine.run(inputs), inputs)
    assert large_plan.scratches == small_plan.scratches[-1:]
    # A graph holds the address, so each new one takes a plain run and a capture.
    assert len(small_plan.executions) == 2 * len(small_plan.scratches)

    def size_of_scratch():
        with Context(None).current():
            failed, _, nbytes = driver.cuMemGetAddressRange(large_plan.scratches[0])
        return None if int(failed) else nbytes

    large.close()
    assert size_of_scratch() == 64 << 20
    small.close()
    assert size_of_scratch() is None


def test_a_graph_is_never_replayed_for_other_shapes(load):
    engine, plan = load()
    # The second has the first's size, and the third fits its buffers: no address changes.
    shapes = [(2, 24, 4, 6), (2, 24, 6, 4), (1, 24, 1, 1), (8, 24, 16, 16), (2, 24, 4, 6)]
    for seed, shape in enumerate(np.repeat(shapes, 3, axis=0).tolist()):
        inputs = feed(seed, tuple(shape))
        assert_right(engine.run(inputs), inputs)
    assert len(plan.executions) == 2 * len(shapes)
    assert plan.executions[0] == plan.executions[5]


def test_each_run_takes_a_profile_that_holds_it_and_records_its_own_graph(load, layer_engine):
    wide, deep = (1, 24, 16, 16), (8, 24, 1, 1)
    layer_engine.ranges = [((1, 24, 1, 1), wide, (2, 24, 32, 32)), ((1, 24, 1, 1), deep, deep)]
    engine, plan = load()
    steps = [(wide, 0), (deep, 1), ((2, 24, 1, 1), 1), ((2, 24, 32, 32), 0), (deep, 1)]
    for seed, (shape, profile) in enumerate(step for step in steps for _ in range(3)):
        assert_right(engine.run(feed(seed, shape)), feed(seed, shape))
        assert engine.active_profile == profile
    assert (plan.switches, len(plan.executions)) == ([1, 0, 1], 2 * len(steps))
    with pytest.raises(InputError, match=r"No profile .* profile 0 takes .* profile 1 takes"):
        engine.run(feed(shape=(8, 24, 16, 16)))
    assert_right(engine.run(feed(shape=deep)), feed(shape=deep))
    assert len(plan.executions) == 2 * len(steps)  # the refusal kept the graph


def test_timing_replays_one_graph_and_leaves_the_engine_usable(load):
    engine, plan = load()
    assert engine.latency_ms(feed()) > 0
    assert len(plan.executions) == 2
    assert_right(engine.run(feed(1)), feed(1))


def test_the_loading_options_reach_the_plan(load, layer_engine):
    load()
    assert layer_engine.loaded_with == (False, None)
    load(allow_host_code=True, weight_streaming_budget="2KiB")
    assert layer_engine.loaded_with == (True, 2048)


def test_an_empty_batch_gives_empty_outputs(load):
    engine, _ = load(cuda_graphs=False)
    assert engine.run(feed(shape=(0, 24, 4, 6)))["y"].shape == (0, 4, 6, 24)


def test_host_arrays_may_be_strided_and_outputs_given(load):
    engine, _ = load()
    inputs, y = feed(), np.empty((2, 4, 6, 24), np.float32)
    outputs = engine.run(inputs | {"x": np.asfortranarray(inputs["x"])}, out={"y": y})
    assert outputs["y"] is y
    assert_right(outputs, inputs)


def test_a_plan_that_cannot_be_captured_still_runs(load):
    engine, plan = load()
    execute = plan.execute

    def execute_after_waiting(addresses, stream):
        checked(driver.cuStreamSynchronize(stream))
        execute(addresses, stream)

    plan.execute = execute_after_waiting
    assert_right(engine.run(feed(0)), feed(0))
    with pytest.warns(RuntimeWarning, match="runs without a CUDA graph") as warned:
        results = [engine.run(feed(seed)) for seed in (1, 2, 3)]
    for seed, outputs in enumerate(results, 1):
        assert_right(outputs, feed(seed))
    assert (len(warned), len(plan.executions)) == (1, 4)


def test_new_values_of_a_shape_input_reach_the_plan_and_end_the_graph(load):
    engine, plan = load()
    size, seen = np.array([3]), []
    plan.inputs["size"] = Input(size.dtype, (1,), (1,), on_host=True)
    set_shapes = plan.set_shapes

    def set_shapes_and_note(shapes, host_values):
        seen.append(host_values["size"])
        return set_shapes(shapes, {})

    plan.set_shapes = set_shapes_and_note
    for size[0] in (3, 3, 3, 4):
        assert_right(engine.run(feed() | {"size": size}), feed())
    assert [values.tolist() for values in seen] == [[3], [4]]
    assert len(plan.executions) == 3


def test_a_refused_run_leaves_the_engine_usable(load):
    engine, _ = load()
    for seed in range(3):
        with pytest.raises(InputError, match=r"'x' has the shape \[9,24,4,6\].*\[8,24,16,16\]"):
            engine.run(feed(shape=(9, 24, 4, 6)))
        with pytest.raises(InputError, match=r"these inputs give \[1,4,6,24\]"):
            engine.run(feed(shape=(1, 24, 4, 6)), out={"y": np.empty(3, np.float32)})
        assert_right(engine.run(feed(seed)), feed(seed))


def test_threads_share_an_engine_and_keep_their_own_context(load):
    engine, _ = load()

    def run(seed):
        return engine.run(feed(seed)), int(checked(driver.cuCtxGetCurrent()))

    with ThreadPoolExecutor(4) as pool:
        for seed, (outputs, context) in enumerate(pool.map(run, range(16))):
            assert_right(outputs, feed(seed))
            assert context == 0


def test_a_thread_with_no_context_loads_onto_the_first_gpu(load):
    with ThreadPoolExecutor(1) as pool:
        engine, _ = pool.submit(load).result()
    assert_right(engine.run(feed()), feed())
    assert Context(0).gpu() == current_gpu()
    with pytest.raises(InputError, match="There is no GPU 99"):
        load(device=99)


def test_closing_frees_the_buffers_and_the_plan(load):
    engine, plan = load()
    with engine:
        outputs = engine.run(feed())
        buffer, watched = plan.executions[0]["x"], weakref.ref(plan)
        Context(None).require_owns(buffer, "x")
        del plan
    gc.collect()
    assert watched() is None
    assert driver.cuMemGetAddressRange(buffer)[0] != driver.CUresult.CUDA_SUCCESS
    assert_right(outputs, feed())
    with pytest.raises(InputError, match="is closed"):
        engine.run(feed())

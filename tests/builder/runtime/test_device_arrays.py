"""The same promises for the arrays and streams of PyTorch, CuPy and PyCUDA."""

import contextlib
import ctypes
import functools
import math

import ml_dtypes
import numpy as np
import pytest
from cuda.bindings import driver

from support.engine_feeds import SHAPE, assert_right, each, feed
from trt_fuse import InputError
from trt_fuse.plugins.harness.device_memory import DeviceMemory, checked

pytestmark = pytest.mark.gpu

OUTPUT_SHAPE = (2, 4, 6, 24)


class Torch:
    def __init__(self):
        self.torch = pytest.importorskip("torch")
        if not self.torch.cuda.is_available():
            pytest.skip("this PyTorch has no CUDA")
        self.array_type = self.torch.Tensor

    def upload(self, array):
        return self.torch.from_numpy(array).cuda()

    def download(self, array):
        return array.cpu().numpy()

    def new_stream(self):
        stream = self.torch.cuda.Stream()
        return stream, stream.cuda_stream, self.torch.cuda.stream(stream)


class CuPy:
    def __init__(self):
        self.cupy = pytest.importorskip("cupy")
        self.array_type, self.upload = self.cupy.ndarray, self.cupy.asarray

    def download(self, array):
        return array.get()

    def new_stream(self):
        stream = self.cupy.cuda.Stream(non_blocking=True)
        return stream, stream.ptr, stream


class PyCuda:
    def __init__(self, primary):
        self.driver = pytest.importorskip("pycuda.driver")
        gpuarray = pytest.importorskip("pycuda.gpuarray")
        self.array_type, self.upload = gpuarray.GPUArray, gpuarray.to_gpu
        self.driver.init()
        if primary:
            self.context = self.driver.Device(0).retain_primary_context()
        else:
            self.context = self.driver.Device(0).make_context()
            self.context.pop()

    def download(self, array):
        return array.get()

    def new_stream(self):
        stream = self.driver.Stream(1)  # non-blocking
        return stream, stream.handle, None  # PyCUDA has no current stream


# Each is made once: a context is slow to create, and must outlive what a failed test leaves.
LIBRARIES = {
    "torch": functools.cache(Torch),
    "cupy": functools.cache(CuPy),
    "pycuda": functools.cache(lambda: PyCuda(primary=True)),
    "pycuda-own-context": functools.cache(lambda: PyCuda(primary=False)),
}


@contextlib.contextmanager
def opened(name):
    library = LIBRARIES[name]()
    with contextlib.ExitStack() as stack:
        if isinstance(library, PyCuda):
            library.context.push()
            stack.callback(library.context.pop)
        yield library


@pytest.fixture(params=LIBRARIES)
def library(request):
    with opened(request.param) as library:
        yield library


def address(array):
    return array.__cuda_array_interface__["data"][0]


def zeros(library):
    return {name: library.upload(np.zeros(OUTPUT_SHAPE, np.float32)) for name in "yt"}


def copy(target, source, stream):
    nbytes = 4 * math.prod(SHAPE)
    checked(driver.cuMemcpyDtoDAsync(address(target), address(source), nbytes, stream))


def stall(stream):
    """Holds the stream for 50 ms, in C: a Python callback would need the interpreter's lock."""
    usleep = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p)
    launch = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
    assert launch(ctypes.c_void_p(stream), usleep, ctypes.c_void_p(50_000)) == 0


def test_arrays_are_used_in_place_and_results_are_of_their_kind(library, load):
    engine, plan = load()
    context = int(checked(driver.cuCtxGetCurrent()))
    inputs = each(library.upload, feed())
    results = [engine.run(inputs) for _ in range(4)]
    for outputs in results:
        assert isinstance(outputs["y"], library.array_type)
        assert_right(each(library.download, outputs), feed())
    assert len({address(outputs["y"]) for outputs in results}) == 4
    assert len(plan.executions) == 2
    assert each(address, inputs).items() <= plan.executions[0].items()
    assert int(checked(driver.cuCtxGetCurrent())) == context


def test_a_graph_is_never_replayed_for_other_arrays(library, load):
    engine, plan = load()
    runs = [(each(library.upload, feed(seed)), zeros(library)) for seed in range(2)]
    for seed, (inputs, out) in enumerate(runs):
        for _ in range(3):
            outputs = engine.run(inputs, out=out)
        assert outputs["y"] is out["y"]
        assert plan.executions[-1] == each(address, inputs | out)
        assert_right(each(library.download, out), feed(seed))
    assert len(plan.executions) == 4


@pytest.fixture(params=["default", "current", "named"])
def callers_stream(request, library):
    """The stream's handle, and a function that runs an engine with that stream as the caller's."""
    stream, handle, as_current = library.new_stream()
    if request.param == "current" and as_current is None:
        pytest.skip("PyCUDA has no current stream")

    def run(engine, inputs, out):
        with as_current if request.param == "current" else contextlib.nullcontext():
            engine.run(inputs, out=out, stream=stream if request.param == "named" else None)

    return 0 if request.param == "default" else handle, run


def test_a_run_follows_the_callers_work_and_does_not_wait_for_it(library, callers_stream, load):
    stream, run = callers_stream
    engine, plan = load()
    engine.run(feed())  # loading a kernel waits for the whole GPU, which would hide a race
    inputs, out = each(library.upload, feed()), zeros(library)
    for seed in (1, 2, 3):  # a plain run, a capture and a replay
        x = library.upload(feed(seed)["x"])
        checked(driver.cuCtxSynchronize())
        stall(stream)
        copy(inputs["x"], x, stream)
        run(engine, inputs, out)
        (status,) = driver.cuStreamQuery(stream)
        checked(driver.cuCtxSynchronize())
        assert_right(each(library.download, out), feed() | {"x": feed(seed)["x"]})
    assert (status, len(plan.executions)) == (driver.CUresult.CUDA_ERROR_NOT_READY, 3)


def test_the_callers_later_work_follows_a_run(library, callers_stream, load):
    stream, run = callers_stream
    engine, plan = load()
    engine.run(feed(1))
    execute = plan.execute

    def execute_late(addresses, engines_stream):
        stall(engines_stream)
        execute(addresses, engines_stream)

    plan.execute = execute_late
    inputs, out, copied = each(library.upload, feed()), zeros(library), zeros(library)
    checked(driver.cuCtxSynchronize())
    run(engine, inputs, out)
    for name in out:
        copy(copied[name], out[name], stream)
    checked(driver.cuCtxSynchronize())
    assert_right(each(library.download, copied), feed())


def test_misaligned_arrays_and_host_arrays_go_through_buffers(library, load):
    engine, _ = load()
    inputs = feed()
    padded = library.upload(np.pad(inputs["gamma"], (1, 0)))
    storage = library.upload(np.zeros(1 + np.prod(OUTPUT_SHAPE), np.float32))
    out = {"y": storage[1:].reshape(OUTPUT_SHAPE)}
    outputs = engine.run(inputs | {"gamma": padded[1:]}, out=out)
    assert_right(each(library.download, outputs), inputs)
    assert library.download(storage)[0] == 0


def test_strided_and_overlapping_arrays_are_refused(library, load):
    engine, plan = load()
    inputs = each(library.upload, feed())
    with pytest.raises(InputError, match="'x' is not contiguous"):
        engine.run(inputs | {"x": inputs["x"][:, :, :, 1:]})
    with pytest.raises(InputError, match="'y' shares memory with 'x'"):
        engine.run(inputs, out={"y": inputs["x"].reshape(OUTPUT_SHAPE)})
    assert not plan.executions


def test_an_array_of_another_context_is_refused(load):
    engine, _ = load(device=0)
    with opened("pycuda-own-context") as library:
        inputs = each(library.upload, feed())
        with pytest.raises(InputError, match="'x' belongs to another CUDA context"):
            engine.run(inputs)
        assert_right(engine.run(feed()), feed())
        assert_right(each(library.download, load()[0].run(inputs)), feed())


def test_torch_tensors_may_be_bfloat16_and_need_gradients(load):
    torch = Torch().torch
    engine, _ = load(ml_dtypes.bfloat16)
    inputs = feed(dtype=ml_dtypes.bfloat16)
    tensors = each(lambda a: torch.from_numpy(a.astype(np.float32)).bfloat16(), inputs)
    outputs = engine.run(tensors | {"x": tensors["x"].cuda().requires_grad_()})
    assert outputs["y"].dtype == torch.bfloat16
    assert_right(
        each(lambda t: t.cpu().float().numpy().astype(ml_dtypes.bfloat16), outputs), inputs
    )


def test_any_cuda_array_interface_is_read(load):
    class Foreign:
        def __init__(self, array):
            self.memory = DeviceMemory.holding(array)
            self.__cuda_array_interface__ = {
                "shape": array.shape,
                "typestr": array.dtype.str,
                "data": (self.memory.address, True),
                "version": 2,
            }

    engine, _ = load()
    assert_right(engine.run(each(Foreign, feed())), feed())


def test_a_stream_under_capture_is_refused(load):
    engine, _ = load()
    stream = checked(driver.cuStreamCreate(1))
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    checked(driver.cuStreamBeginCapture(stream, relaxed))
    try:
        with pytest.raises(InputError, match="being captured"):
            engine.run(feed(), stream=int(stream))
    finally:
        driver.cuGraphDestroy(checked(driver.cuStreamEndCapture(stream)))
    assert_right(engine.run(feed(), stream=int(stream)), feed())
    driver.cuStreamDestroy(stream)

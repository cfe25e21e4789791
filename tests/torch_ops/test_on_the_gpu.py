import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

from support.torch_models import text_inputs, tiny_language_model, tiny_unet, unet_inputs
from support.torch_ops import CASES, LAYOUTS, AllCases, first_case, ops
from trt_fuse import InputError
from trt_fuse.plugins.ops.attention_8bit.support import obstacle
from trt_fuse.torch import use_plugins

pytestmark = pytest.mark.gpu
cases = pytest.mark.parametrize("case", CASES, ids=str)
GPU = "cuda"


def half_inputs(case, **options):
    return tuple(map(LAYOUTS["channels_last"], case.inputs(torch.float16, GPU, **options)))


def runnable_cases():
    return AllCases([case for case in CASES if case.name != "attention_8bit" or not obstacle()])


def captured(function, *inputs):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = function(*inputs)
    return graph, outputs


@cases
def test_every_type_and_layout_is_right(case):
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        for layout in LAYOUTS.values():
            inputs = list(map(layout, case.inputs(dtype, GPU)))
            case.assert_right(case(*inputs), inputs)


@cases
def test_an_empty_batch_gives_empty_results_or_a_mean_of_nan(case):
    for y in case(*half_inputs(case, batch=0)):
        assert y.numel() == 0 or (y.ndim == 0 and y.isnan())
    torch.cuda.synchronize()


@cases
def test_opcheck(case):
    results = torch.library.opcheck(case.op, half_inputs(case), case.options)
    assert set(results.values()) == {"SUCCESS"}


@cases
def test_the_first_call_of_a_shape_can_be_captured(case):
    inputs = half_inputs(case, batch=13)
    graph, outputs = captured(case, *inputs)
    for x, fresh in zip(inputs, half_inputs(case, batch=13, seed=1), strict=True):
        x.copy_(fresh)
    graph.replay()
    case.assert_right(outputs, inputs)


def test_threads_launch_on_their_own_streams():
    model = runnable_cases()
    model(*half_inputs(model))  # loading a kernel may wait for every stream

    def run(seed):
        late = half_inputs(model, seed=seed)
        inputs = list(map(torch.zeros_like, late))
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)  # on any other stream, the kernels would read zeros
            for x, values in zip(inputs, late, strict=True):
                x.copy_(values)
            model.assert_right(model(*inputs), late)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3)))


def test_inductor_compiles_every_operator_for_any_batch():
    model = runnable_cases()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for batch in (3, 6):
        inputs = half_inputs(model, batch=batch)
        model.assert_right(compiled(*inputs), inputs)


def test_inductor_s_own_graphs_replay_an_operator():
    case = first_case("groupnorm")
    compiled = torch.compile(
        lambda *inputs: case.op(*inputs, **case.options), mode="reduce-overhead"
    )
    for seed in range(4):
        inputs = half_inputs(case, seed=seed)
        case.assert_right([compiled(*inputs)], inputs)


def test_a_gradient_is_refused():
    x = torch.ones(2, 4, device=GPU, requires_grad=True)
    with pytest.raises(InputError, match="is for inference"):
        ops.geglu(x).sum().backward()


def test_the_tensors_gpu_is_used_whichever_is_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model = runnable_cases()
    inputs = model.inputs(torch.float16, "cuda:1")
    model.assert_right(model(*inputs), inputs)


def error(actual, exact):
    return ((actual.cpu().float() - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("fusions", ["all", "all,linear_glu"])
@torch.no_grad()
def test_a_swapped_unet_replays_as_accurately_as_the_stock_one(fusions, layout):
    stock = tiny_unet(transformer_layers_per_block=2)
    exact = stock(*unet_inputs()).sample
    stock.to(GPU, torch.float16, memory_format=layout)
    model, inputs = copy.deepcopy(stock), unet_inputs(torch.float16, GPU, layout)
    use_plugins(model, fusions)
    allowed = 2 * error(stock(*inputs).sample, exact)
    assert error(model(*inputs).sample, exact) < allowed
    graph, output = captured(model, *inputs)
    graph.replay()
    assert error(output.sample, exact) < allowed


@torch.no_grad()
def test_a_captured_unet_s_branches_read_each_replay_s_inputs():
    model = tiny_unet(transformer_layers_per_block=2, use_linear_projection=True)
    use_plugins(model.to(GPU, torch.float16, memory_format=torch.channels_last))
    sample, _, context = unet_inputs(torch.float16, GPU, torch.channels_last)
    inputs = (sample, torch.zeros(2, device=GPU), context)
    model(*inputs)
    graph, output = captured(model, *inputs)
    for step in (900, 400, 20):
        inputs[1].fill_(step)
        context.normal_()
        graph.replay()
        assert error(output.sample, model(*inputs).sample.cpu().float()) < 2e-3


@pytest.mark.parametrize("fusions", ["all", "all,linear_cross_entropy"])
def test_a_swapped_gpt2_has_the_same_loss(fusions):
    model = tiny_language_model()
    exact = model(**text_inputs()).loss
    use_plugins(model.to(GPU, torch.float16), fusions)
    assert error(model(**text_inputs(GPU)).loss, exact) < 2e-3

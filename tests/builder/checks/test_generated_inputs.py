import numpy as np
import pytest

from support.builder_models import loss, parse
from trt_fuse import graph_passes
from trt_fuse.builder.checks.generated_inputs import InputGenerator
from trt_fuse.builder.common.profile import resolve_profile
from trt_fuse.builder.common.signature import model_inputs
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.models import language_model


@pytest.fixture
def generate(tmp_path):
    def generate(proto, shapes=None):
        inputs = model_inputs(proto.graph)
        profile = resolve_profile(inputs, None, shapes, None)
        return InputGenerator(Model(proto, tmp_path), inputs)(profile.opt)

    return generate


@pytest.mark.parametrize("labels", ["int32", "int64"])
def test_labels_cover_the_classes_and_the_ignored_value(generate, labels):
    feed = generate(loss(labels=labels, batch="500"))
    assert feed["labels"].dtype == labels
    assert set(feed["labels"]) == {-100, *range(7)}
    assert feed["logits"].min() < -2 < 2 < feed["logits"].max()


def test_labels_are_recognised_in_an_expanded_model_too(generate, tmp_path):
    fused, _ = graph_passes.fuse(Model(loss(batch="500"), tmp_path), tuple(graph_passes.FUSIONS))
    assert set(generate(graph_passes.expand(fused).proto)["labels"]) == {-100, *range(7)}


def test_token_ids_span_the_vocabulary_and_are_never_ignored(generate):
    feed = generate(language_model(dynamic=True), "input_ids:8x256")
    assert 0 <= feed["input_ids"].min() < 10
    assert 990 < feed["input_ids"].max() <= 1000
    assert feed["labels"].min() == -100
    assert 990 < feed["labels"].max() <= 1000


def test_ids_that_are_also_the_labels_suit_both_uses(generate):
    model = parse(
        """(int64[200] ids) => (float loss) {
            logits = Gather(table, ids)
            loss = SoftmaxCrossEntropyLoss<ignore_index=-100>(logits, ids)
        }""",
        table=np.ones((9, 4), np.float32),
    )
    assert set(generate(model)["ids"]) == set(range(4))


def test_soft_labels_are_distributions_over_the_class_axis(generate):
    model = parse(
        """(float[2,5,3] logits, float[2,5,3] target) => (float[2,5,3] y) {
            log_p = LogSoftmax<axis=1>(logits)
            y = Mul(target, log_p)
        }"""
    )
    target = generate(model)["target"]
    assert target.min() > 0
    np.testing.assert_allclose(target.sum(1), 1, rtol=1e-6)


def test_masks_timesteps_positions_and_pixels(generate):
    model = parse(
        """(int64[2,8] attention_mask, float16[50] timestep, int64[2,8] position_ids,
            uint8[999] image, float[99] variance) => (float[2,8] y, float[99] z) {
            y = Gather(table, position_ids)
            z = Sqrt(variance)
        }""",
        table=np.ones(16, np.float32),
    )
    feed = generate(model)
    assert feed["attention_mask"].tolist() == [[1] * 8, [1] * 6 + [0] * 2]
    assert 1 <= feed["timestep"].min() < 500 < feed["timestep"].max() < 1000
    assert feed["position_ids"].tolist() == [list(range(8))] * 2
    assert feed["image"].max() > 250
    assert feed["variance"].min() > 0


def test_the_same_shapes_give_the_same_values(generate):
    np.testing.assert_equal(generate(loss()), generate(loss()))


SCALINGS = {
    "first": "s = Mul(u, thousand) a = Mul(s, frequencies)",
    "last": "s = Mul(u, frequencies) a = Mul(thousand, s)",
    "as a division": "s = Div(u, thousandth) a = Mul(s, frequencies)",
    "in the frequencies": "a = MatMul(u, scaled)",
    "reversed": "c = Constant<value_int=1000>() k = CastLike(c, u) r = Sub(u, u) a = Mul(r, k)",
}


def embedding(scaling, name, dtype="float"):
    frequencies = np.float32([[1, 0.1, 0.01]])
    return parse(
        f"({dtype}[50,1] {name}) => (float[50,3] y) "
        f"{{ u = Cast<to=1>({name}) {scaling} y = Sin(a) }}",
        thousand=np.float32(1000),
        thousandth=np.float32(0.001),
        frequencies=frequencies,
        scaled=1000 * frequencies,
    )


@pytest.mark.parametrize("name", ["timestep", "guidance", "input_3"])
@pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS)
def test_a_timestep_that_the_model_multiplies_by_1000_runs_from_0_to_1(generate, scaling, name):
    values = generate(embedding(scaling, name))[name]
    assert 0 < values.min() < 0.5 < values.max() <= 1


def test_a_timestep_that_it_does_not_multiply_runs_to_999(generate):
    assert generate(embedding("a = Mul(u, frequencies)", "timestep"))["timestep"].max() > 500


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_16_bit_timestep_loses_nothing_when_it_is_multiplied(generate, dtype):
    values = generate(embedding(SCALINGS["first"], "t", dtype))["t"]
    products = 1000 * values.astype(float)
    assert len(set(products.flat)) > 1
    np.testing.assert_array_equal(products.astype(values.dtype).astype(float), products)

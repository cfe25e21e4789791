import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from trt_fuse.models.transformer import Config, FusedTransformer, Transformer  # noqa: E402

TINY = Config(vocabulary=101, positions=16, width=32, heads=4, layers=2)


@pytest.fixture
def stock():
    torch.manual_seed(0)
    model = Transformer(TINY).requires_grad_(False)
    for weight in model.norms.parameters():
        weight.add_(0.3 * torch.randn_like(weight))
    return model


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_both_versions_give_the_same_losses_from_the_same_weights(stock, device, monkeypatch):
    # The ops evaluate CPU tensors only for the ONNX exporter.
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: device == "cpu")
    fused = FusedTransformer.sharing_weights(stock.to(device))
    tokens, labels = torch.randint(TINY.vocabulary, (2, 3, 11), device=device)
    labels[1, 4] = -100
    losses = fused(tokens, labels)
    torch.testing.assert_close(losses, stock(tokens, labels), atol=1e-4, rtol=0)
    assert losses[1, 4] == 0
    assert [w.data_ptr() for w in fused.parameters()] == [w.data_ptr() for w in stock.parameters()]


def test_a_position_does_not_see_later_tokens(stock):
    tokens, labels = torch.randint(TINY.vocabulary, (2, 1, 8))
    other = tokens.clone()
    other[0, 5] = (other[0, 5] + 1) % TINY.vocabulary
    changed = stock(tokens, labels) != stock(other, labels)
    assert changed[0].tolist() == [False] * 5 + [True] * 3


def test_the_default_has_the_weights_of_gpt2_small():
    with torch.device("meta"):
        model = Transformer(Config(vocabulary=50257))
    assert sum(weight.numel() for weight in model.parameters()) == 124_439_808

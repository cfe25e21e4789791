import pytest


@pytest.fixture
def calls():
    """The operators run on the CPU, in plain PyTorch. This is the log of their calls."""
    from support.torch_ops import cpu_kernels

    with cpu_kernels() as log:
        yield log

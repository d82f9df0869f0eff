import pytest


@pytest.fixture
def traced():
    """torch.compile traces as usual, but generates no kernels, which take the C++ compiler seconds each."""
    import torch

    with torch.compiler.set_stance(force_backend="aot_eager"):
        yield

import gc

import pytest


def pytest_collection_finish():
    """The engines collect garbage for each learner that they drop, which would walk all that the tests imported."""
    gc.freeze()


@pytest.fixture
def traced():
    """torch.compile traces as usual, but generates no kernels, which take the C++ compiler seconds each."""
    import torch

    with torch.compiler.set_stance(force_backend="aot_eager"):
        yield

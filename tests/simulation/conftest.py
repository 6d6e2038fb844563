import gc

import pytest


@pytest.fixture
def small_heap():
    """Each simulation searches all objects for generators, and a session holds a million.

    This hides the older ones, so it is for models that draw only from torch.
    """
    gc.freeze()
    yield
    gc.unfreeze()

import numpy as np
import pytest

from pyro_disco.regression import boosting, smoother


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True, scope="module")
def _short_second_opinions():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(smoother, "_NUM_STEPS", 4)
        patch.setattr(boosting, "_MOST_TREES", 60)
        yield

import numpy as np
import pytest

from pyro_disco.regression.model import gaussian_process
from pyro_disco.regression.training import boosting


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True, scope="module")
def _short_fits_of_the_means():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gaussian_process, "_NUM_STEPS", 4)
        patch.setattr(boosting, "_MOST_TREES", 60)
        yield

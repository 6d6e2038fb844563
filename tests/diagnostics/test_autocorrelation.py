import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from pyro_disco.mcmc.autocorrelation import memory_of
from pyro_disco.mcmc.label_statistics import indicator_statistics
from tests.diagnostics.cases import sticky_labels


def test_bits_and_real_numbers_give_the_same_memory():
    labels = sticky_labels(np.random.default_rng(0), 4, 3, 0.5).reshape(4, 200, 16)
    found = indicator_statistics(labels)
    indicators = 1.0 * (labels[..., found.variables] == found.labels)
    assert_allclose(memory_of(indicators), np.maximum(found.memory, 1))


def test_stuck_chains_have_no_memory():
    assert_array_equal(memory_of(np.full((4, 30, 2), 0.1)), 1)

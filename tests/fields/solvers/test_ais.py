import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_disco import FactorGraph
from tests.graphs import ising, random_graph


@settings(max_examples=15)
@given(
    st.integers(0, 10**6),
    st.integers(2, 3),
    st.sampled_from([(2,), (2, 3)]),
    st.sampled_from([0, 0.25]),
    st.integers(0, 2),
)
def test_the_estimate_matches_enumeration(seed, num_labels, arities, forbidden, clamped):
    graph, naive = random_graph(seed, 5, num_labels, arities, forbidden, clamped)
    value, stderr = graph.estimate_log_partition(num_chains=256, num_sweeps=200)
    assert stderr < 0.1
    assert abs(value - naive.log_partition()) <= 4.5 * stderr + 1e-4


def test_the_standard_error_is_honest():
    graph = ising(6, 0.4, 0.1)
    copies = graph.clamp(torch.full((200, 6, 6), -1))
    values, stderrs = copies.estimate_log_partition(num_chains=128, num_sweeps=100)
    errors = (values - graph.log_partition()) / stderrs
    assert abs(errors.mean()) < 4 / np.sqrt(200)
    assert abs(errors.std() - 1) < 4 / np.sqrt(400)


def test_masks_of_minus_a_billion_are_handled():
    logits = torch.randn(5, 3).index_fill(1, torch.tensor(1), -1e9)
    value, stderr = FactorGraph(logits=logits).estimate_log_partition(num_sweeps=200)
    assert abs(value - logits.logsumexp(-1).sum()) < 4 * stderr < 0.3


def test_too_few_sweeps_are_refused():
    with pytest.raises(ValueError, match=r"carry all the weight.*num_sweeps"):
        ising(30, 0.5).estimate_log_partition(num_chains=64, num_sweeps=5)

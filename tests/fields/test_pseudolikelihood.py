import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.graphs import random_graph

seeds = st.integers(0, 10**6)


@given(seeds, st.sampled_from([(2,), (1, 2, 3)]), st.sampled_from([0, 0.15]))
def test_pseudolikelihood_matches_a_naive_loop(seed, arities, forbidden):
    graph, naive = random_graph(seed, 5, 3, arities, forbidden)
    labels = graph.sample().numpy()
    assert_allclose(
        graph.pseudolikelihood().log_prob(labels), naive.pseudolikelihood(labels), atol=1e-9
    )


@given(seeds)
def test_pseudolikelihood_leaves_out_factors_with_unknown_labels(seed):
    graph, naive = random_graph(seed, 6, 3, (2, 3))
    labels = np.random.default_rng(seed).integers(-1, 3, 6)
    assert_allclose(
        graph.pseudolikelihood().log_prob(labels), naive.pseudolikelihood(labels), atol=1e-9
    )


def test_pseudolikelihood_knows_clamped_labels():
    graph = random_graph(0)[0].clamp([1, -1, -1, -1]).pseudolikelihood()
    assert graph.log_prob([-1, 0, 1, 1]) == graph.log_prob([1, 0, 1, 1])
    assert graph.log_prob([0, 0, 1, 1]) == -np.inf

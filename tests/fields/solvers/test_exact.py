import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pyro_disco import FactorGraph, Factors
from tests.graphs import ising, random_graph
from tests.oracles import NaiveGraph, assert_draws_follow

graphs = st.builds(
    random_graph,
    st.integers(0, 10**6),
    st.integers(3, 5),
    st.integers(1, 3),
    st.sampled_from([(), (2,), (2, 2), (1, 2, 3)]),
    st.sampled_from([0, 0.3]),
    st.integers(0, 3),
)


@given(graphs)
def test_exact_answers_match_enumeration(pair):
    graph, naive = pair
    assert_allclose(graph.log_partition(), naive.log_partition(), atol=1e-9)
    assert_allclose(graph.marginals("exact"), naive.marginals(), atol=1e-9)
    assert_allclose(graph.log_prob(naive.labellings()).exp(), naive.probabilities(), atol=1e-9)
    best = graph.map("exact")
    assert_allclose(
        [best.energy, best.lower_bound, naive.energy(best.labels)], naive.minimum(), atol=1e-9
    )
    assert_draws_follow(graph.sample((5000,)), naive)


def test_variables_with_different_label_counts():
    table = torch.randn(2, 4).double()
    unary = torch.randn(2, 4).double()
    graph = FactorGraph(
        energies=unary, factors=[Factors([[0, 1]], energies=table)], label_counts=[2, 4]
    )
    padded = np.vstack([table, np.full((2, 4), np.inf)])
    naive = NaiveGraph(unary.numpy(), [((0, 1), padded)])
    assert_allclose(graph.marginals(), naive.marginals(), atol=1e-9)
    assert_allclose(graph.energy(naive.labellings()), naive.energy(naive.labellings()))
    assert_allclose(
        graph.pseudolikelihood().log_prob([1, 3]), naive.pseudolikelihood(np.array([1, 3]))
    )
    assert_draws_follow(graph.expand((3000,)).sample(), naive)


def test_a_long_chain_matches_its_transfer_matrix():
    graph = FactorGraph.grid(
        energies=torch.zeros(1, 3000, 2).double(), pair_energies={(0, 1): 1 - np.eye(2)}
    )
    assert_allclose(graph.log_partition(), np.log(2) + 2999 * np.log1p(np.exp(-1)))


def test_clamping_brings_a_large_graph_within_the_budget():
    given = torch.ones(60, 60, dtype=torch.long)
    given[30, 30] = -1
    marginals = ising(60, 0.25).clamp(given).marginals("exact")
    assert_allclose(marginals[30, 30, 1], 1 / (1 + np.exp(-2)), rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "alternative"),
    [
        (lambda graph: graph.log_prob(torch.zeros(60, 60)), "pseudolikelihood"),
        (lambda graph: graph.log_partition(), "estimate_log_partition"),
        (lambda graph: graph.marginals("exact"), "gibbs"),
        (lambda graph: graph.map("exact"), "anneal"),
    ],
)
def test_past_the_budget_exact_methods_name_an_alternative(call, alternative):
    with pytest.raises(ValueError, match=f"budget.*{alternative}"):
        call(ising(60, 0.3))


def test_past_the_budget_sampling_warns_once_unless_told_the_sweeps():
    graph = ising(40, 0.1)
    with pytest.warns(UserWarning, match="num_sweeps=") as caught:
        draws = [graph.sample(), graph.marginals(), graph.expand((2,)).sample()]
    assert len(caught) == 1
    assert draws[2].shape == ising(40, 0.1, num_sweeps=5).sample((2,)).shape == (2, 40, 40)


def test_contradictory_constraints_are_reported():
    differ = Factors([[0, 1], [1, 2], [2, 0]], energies=[[torch.inf, 0], [0, torch.inf]])
    graph = FactorGraph(energies=torch.zeros(3, 2), factors=[differ])
    for call in (graph.sample, graph.log_partition, graph.map, lambda: graph.marginals("gibbs")):
        with pytest.raises(ValueError, match="Every labelling has infinite energy"):
            call()

"""A new method is one row of the table, and "auto" is read off it."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from pyro_disco import FactorGraph, Factors
from pyro_disco.fields.solvers.methods import METHODS, Method, choose
from pyro_disco.fields.solvers.minimize import Minimum
from tests.graphs import ising, random_graph


def greedy(potentials):
    energies = potentials.unary_array.min(-1).sum(-1)
    return Minimum(potentials.unary_array.argmin(-1), energies, energies)


def independent_draws(potentials, num_draws, rng):
    noise = rng.gumbel(size=(num_draws, *potentials.unary.shape))
    return (potentials.unary_array - noise).argmin(-1)


def has_no_factors(potentials):
    return not potentials.factors


@pytest.fixture
def independence(monkeypatch):
    """The only methods of each task are now those for graphs without factors."""
    solvers = {
        "marginals": (lambda potentials: (-potentials.unary).softmax(-1), ()),
        "map": (greedy, ()),
        "sample": (independent_draws, ("num_draws", "rng")),
        "log_partition": (lambda potentials: (-potentials.unary).logsumexp(-1).sum(-1), ()),
    }
    for task, (solve, options) in solvers.items():
        row = Method("independent", solve, options, has_no_factors, refusal="It takes no factors.")
        monkeypatch.setitem(METHODS, task, [row])


def test_a_new_row_serves_the_graphs_calls(independence):
    logits = torch.randn(2, 5, 3)
    graph = FactorGraph(logits=logits).expand((4, 2))
    assert_allclose(graph.marginals("independent")[3], logits.softmax(-1))
    assert_allclose(graph.log_partition()[3], logits.logsumexp(-1).sum(-1))
    labels = graph.map().labels
    assert torch.equal(labels[3], logits.argmax(-1))
    assert_allclose(graph.log_prob(labels)[3], logits.log_softmax(-1).amax(-1).sum(-1), 1e-5)
    assert graph.sample((7,)).shape == (7, 4, 2, 5)


def test_a_new_row_is_named_in_errors_and_refuses_in_its_own_words(independence):
    with pytest.raises(ValueError, match="one of 'auto', 'independent', not 'bp'"):
        ising(2, 0.1).marginals("bp")
    with pytest.raises(ValueError, match="It takes no factors"):
        ising(2, 0.1).marginals("independent")


def test_auto_is_the_first_row_that_accepts_a_graph_and_can_afford_it(monkeypatch):
    def is_small(potentials, plans):
        return potentials if potentials.num_variables < 5 else None

    rows = [
        Method("independent", greedy, accepts=has_no_factors),
        Method("small", greedy, plan=is_small),
        Method("general", greedy),
    ]
    monkeypatch.setitem(METHODS, "map", rows)
    graphs = [FactorGraph(logits=torch.zeros(9, 2)), ising(2, 0.1), ising(3, 0.1)]
    assert [choose("map", "auto", graph._potentials(), {})[0] for graph in graphs] == rows


def test_past_the_budget_auto_anneals_a_graph_that_trws_cannot_take():
    rng = np.random.default_rng(0)
    triples = [rng.permutation(40)[:3] for _ in range(400)]
    group = Factors(np.array(triples), energies=rng.normal(size=(2, 2, 2)))
    graph = FactorGraph(energies=torch.zeros(40, 2), factors=[group])
    method, _ = choose("map", "auto", graph._potentials(), {})
    assert method.name == "anneal"


def test_methods_that_draw_nothing_leave_the_random_state_alone():
    graph, _ = random_graph(0)
    before = torch.get_rng_state()
    graph.marginals()
    graph.map()
    graph.log_partition()
    assert torch.equal(torch.get_rng_state(), before)

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pyro_disco import FactorGraph, Factors
from tests.benchmarks import plain
from tests.benchmarks.workloads import Workload, build
from tests.graphs import ising, random_graph, random_grid

seeds = st.integers(0, 10**6)


@given(seeds, st.sampled_from([2, 3, 8, 9]), st.sampled_from([0, 0.3]), st.integers(0, 4))
def test_trws_brackets_the_enumerated_minimum(seed, num_labels, forbidden, clamped):
    graph, naive = random_graph(seed, 4, num_labels, (2, 2), forbidden, clamped)
    best = graph.map("trws")
    assert best.lower_bound - 1e-3 <= naive.minimum() <= best.energy + 1e-4
    assert_allclose(best.energy, naive.energy(best.labels), atol=1e-4)
    assert best.energy.isfinite()


# Each SIMD width is compiled anew, and those past 32 run the same code as 32.
WIDE = [pytest.param(num_labels, marks=pytest.mark.slow) for num_labels in (33, 70)]


@pytest.mark.parametrize("num_labels", [2, 7, 8, 9, 16, 17, 32, *WIDE])
def test_trws_is_exact_on_a_tree(num_labels):
    rng = np.random.default_rng(num_labels)
    edges = rng.permutation(30)[[(child, rng.integers(child)) for child in range(1, 30)]]
    tables = rng.normal(size=(29, num_labels, num_labels))
    graph = FactorGraph(
        energies=rng.normal(size=(3, 30, num_labels)), factors=[Factors(edges, energies=tables)]
    )
    best = graph.map("trws")
    exact = graph.map("exact")
    assert torch.equal(best.labels, exact.labels)
    assert_allclose(best.lower_bound, exact.energy, atol=1e-3)


def test_trws_has_the_bound_of_a_plain_implementation():
    arrays = Workload(9, 5, [(0, 1), (1, 0), (2, -1)], 3).arrays()
    expected = plain.trws.py_func(*plain.stack(*arrays), 3)
    assert_allclose(build(*arrays).map("trws", num_sweeps=3).lower_bound, expected, rtol=1e-5)


def test_auto_proves_the_minimum_of_a_large_attractive_model():
    potts = 1 - torch.eye(2)
    graph = FactorGraph.grid(
        energies=torch.randn(60, 60, 2), pair_energies={(0, 1): potts, (1, 0): potts}
    )
    best = graph.map()
    assert_allclose([best.lower_bound, graph.energy(best.labels)], best.energy, atol=0.01)


def test_auto_improves_on_trws_in_a_frustrated_model():
    graph, _ = random_grid(
        0, (30, 30), 2, [(0, 1), (1, 0), (1, 1), (0, 2), (2, 0), (2, -1)], scale=2
    )
    best = graph.map()
    decoded = graph.map("trws")
    assert decoded.lower_bound == best.lower_bound < best.energy < decoded.energy


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
@pytest.mark.parametrize(
    ("num_labels", "arities", "num_chains"), [(2, (2, 2), 1), (2, (2, 2), 16), (3, (2, 3), 4)]
)
def test_annealing_finds_the_minimum_at_any_scale(num_labels, arities, num_chains, scale):
    graph, naive = random_graph(0, 7, num_labels, arities, scale=scale)
    best = graph.map("anneal", num_chains=num_chains)
    assert_allclose([best.energy, naive.energy(best.labels)], naive.minimum(), rtol=1e-5)
    assert best.lower_bound == -np.inf


def test_trws_refuses_larger_factors():
    with pytest.raises(ValueError, match=r"at most two variables.*anneal"):
        random_graph(0, arities=(3,))[0].map("trws")


@pytest.mark.parametrize("method", ["auto", "trws", "anneal"])
def test_a_feasible_labelling_is_found_under_global_constraints(method):
    """Labels may only rise, by at most one a row, from the clamped top to the clamped bottom."""
    steps = torch.arange(8) - torch.arange(8)[:, None]
    layered = torch.where((steps == 0) | (steps == 1), 0, torch.inf)
    level = torch.where(steps.abs() <= 1, 0, torch.inf)
    given = torch.full((24, 30), -1)
    given[0], given[-1] = 0, 7
    graph = FactorGraph.grid(
        energies=torch.randn(24, 30, 8), pair_energies={(1, 0): layered, (0, 1): level}
    )
    clamped = graph.clamp(given)
    best = clamped.map(method, num_sweeps=50)
    assert clamped.energy(best.labels).isfinite()


def test_a_large_contradiction_gets_a_clear_error():
    equal = torch.where(torch.eye(2) == 1, 0, torch.inf)
    given = torch.full((30, 30), -1)
    given[0, 0], given[-1, -1] = 0, 1
    graph = FactorGraph.grid(
        energies=torch.zeros(30, 30, 2), pair_energies={(0, 1): equal, (1, 0): equal}
    )
    with pytest.raises(ValueError, match="No labelling of finite energy was found"):
        graph.clamp(given).marginals("gibbs")


def test_a_fully_clamped_graph_has_one_answer():
    graph = ising(3, 0.5).clamp(torch.eye(3))
    for method in ("exact", "trws", "anneal"):
        assert torch.equal(graph.map(method).labels, torch.eye(3).long())
    assert torch.equal(graph.marginals("gibbs")[..., 1], torch.eye(3))
    assert_allclose(
        graph.estimate_log_partition(num_sweeps=5).value, graph.log_partition(), rtol=1e-6
    )


@pytest.mark.parametrize("huge", [1e3, 1e6])
def test_a_huge_penalty_does_not_keep_annealing_hot(huge):
    unary = 0.3 * torch.randn(30, 30, 3)
    energies = []
    for penalty in (torch.inf, huge):
        table = 1 - torch.eye(3)
        table[0, 2] = penalty
        graph = FactorGraph.grid(energies=unary, pair_energies={(0, 1): table, (1, 0): table})
        energies.append(graph.map("anneal", num_chains=4).energy)
    assert energies[1] < energies[0] + 30  # a chain that ends hot is some 150 above


@pytest.mark.parametrize("scale", [0, 1e-6, 1e4])
def test_trws_is_exact_on_a_chain_whatever_the_unaries_size(scale):
    graph = FactorGraph.grid(
        energies=scale * torch.randn(1, 200, 3), pair_energies={(0, 1): torch.randn(3, 3)}
    )
    best = graph.map("trws")
    assert_allclose([best.energy, best.lower_bound], graph.map("exact").energy, rtol=1e-5)


def test_annealed_chains_each_give_their_best_regions():
    """No one chain of five sweeps gets all of 300 separate grids right."""
    generator = torch.Generator().manual_seed(0)
    unary, tables = torch.randn(300, 4, 2, generator=generator), torch.tensor([[-3.0, 0], [0, -3]])
    ring = torch.tensor([[0, 1], [1, 2], [2, 3], [3, 0]])
    least = FactorGraph(energies=unary, factors=[Factors(ring, energies=tables)]).map().energy.sum()
    pairs = (4 * torch.arange(300)[:, None, None] + ring).flatten(0, 1)
    graph = FactorGraph(energies=unary.flatten(0, 1), factors=[Factors(pairs, energies=tables)])
    assert graph.map("anneal", num_chains=1, num_sweeps=5).energy > least + 10
    assert graph.map("anneal", num_chains=32, num_sweeps=5).energy < least + 0.01

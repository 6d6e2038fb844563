"""A table family that the package has never seen works everywhere, through ``dense()``."""

import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from pyro_disco import FactorGraph, Factors, Gibbs, VectorizedMCMC
from tests.graphs import field_model, run_mcmc
from tests.oracles import NaiveGraph, assert_counts_follow, assert_draws_follow

PAIRS = [(0, 1), (1, 2), (3, 1)]  # a tree, on which TRW-S is exact
WEIGHTS = np.array([1.5, -0.7, 0.4])
UNARY = np.random.default_rng(0).normal(size=(4, 3))
NAIVE = NaiveGraph(
    UNARY, [(pair, weight * (1 - np.eye(3))) for pair, weight in zip(PAIRS, WEIGHTS, strict=True)]
)


@dataclass
class WeightedPotts:
    weights: torch.Tensor

    @property
    def shape(self):
        return len(self.weights), 3, 3

    def dense(self):
        return self.weights[:, None, None] * (1 - torch.eye(3))


def potts_graph(weights, index=(0, 1, 2)):
    variables = torch.tensor(PAIRS).int()
    group = Factors.trusted(variables, WeightedPotts(weights), torch.tensor(index).int())
    return FactorGraph(energies=UNARY, factors=[group])


@pytest.fixture
def graph():
    return potts_graph(torch.tensor(WEIGHTS))


def test_exact_inference_falls_back_on_dense_tables(graph):
    labellings = NAIVE.labellings()
    assert_allclose(graph.energy(labellings), NAIVE.energy(labellings))
    assert_allclose(graph.log_prob(labellings).exp(), NAIVE.probabilities())
    assert_allclose(graph.log_partition(), NAIVE.log_partition())
    assert_allclose(graph.marginals("exact"), NAIVE.marginals())
    assert_draws_follow(graph.sample((3000,)), NAIVE)


def test_the_pseudolikelihood_falls_back_on_dense_tables(graph):
    labels = np.array([0, 2, 2, 1])
    assert_allclose(graph.pseudolikelihood().log_prob(labels), NAIVE.pseudolikelihood(labels))


@pytest.mark.parametrize("scale", [2.0**-20, 1, 2.0**20])
@pytest.mark.parametrize("method", ["exact", "trws", "anneal"])
def test_every_minimiser_falls_back_on_dense_tables(method, scale):
    graph = potts_graph(torch.tensor(scale * WEIGHTS))
    naive = NaiveGraph(UNARY, [(pair, scale * table) for pair, table in NAIVE.factors])
    best = graph.map(method, num_chains=16)
    assert_allclose([best.energy, naive.energy(best.labels)], naive.minimum())


def test_chains_fall_back_on_dense_tables(graph):
    frequencies = graph.marginals("gibbs", num_chains=1000, num_sweeps=40).numpy()
    assert_counts_follow((1000 * frequencies).round(), 1000, NAIVE.marginals())
    estimate = graph.estimate_log_partition(num_chains=256, num_sweeps=200)
    assert abs(estimate.value - NAIVE.log_partition()) < 4 * estimate.stderr < 0.1
    options = {"num_samples": 1, "warmup_steps": 40, "num_chains": 1000}
    run = run_mcmc(Gibbs(field_model), graph, runner=VectorizedMCMC, **options)
    assert_draws_follow(run.get_samples()["y"], NAIVE)


def test_a_family_is_written_as_dense_tables(graph, tmp_path):
    graph.to_uai(tmp_path / "a.uai")
    assert_allclose(FactorGraph.from_uai(tmp_path / "a.uai").marginals(), NAIVE.marginals())


def test_gradients_reach_the_weights():
    weights = torch.tensor(WEIGHTS, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda values: potts_graph(values).log_prob([0, 1, 1, 2]), weights
    )
    assert torch.autograd.gradcheck(lambda values: potts_graph(values).marginals(), weights)


def test_the_family_reaches_the_solvers_so_that_they_can_take_a_fast_path():
    batch = potts_graph(torch.tensor(WEIGHTS), index=[[0, 1, 2], [2, 1, 0]])
    potentials = batch.clamp([1, -1, -1, -1])._potentials().select(np.array([1]))
    assert isinstance(potentials.factors[0].tables, WeightedPotts)


def test_energies_can_be_read_and_replaced():
    tables = torch.randn(1, 2, 2)
    group = Factors([[0, 1]], energies=tables)
    assert group.energies is tables
    group.energies = 2 * tables
    assert torch.equal(group.tables.dense(), 2 * tables)


def test_factors_from_before_table_families_unpickle():
    group = Factors([[0, 1]], energies=torch.eye(2))
    old = Factors.__new__(Factors)
    state = {"variables": group.variables, "energies": group.energies, "index": group.index}
    old.__setstate__(state)
    for restored in (old, pickle.loads(pickle.dumps(old)), copy.deepcopy(group)):
        assert vars(restored).keys() == vars(group).keys()
        assert torch.equal(restored.energies, group.energies)

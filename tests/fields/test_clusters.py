"""Cluster moves against enumeration, alone and as the samplers use them."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from pyro_disco import FactorGraph, Gibbs, VectorizedMCMC, diagnose
from pyro_disco.fields.chains.clusters import ClusterMoves
from pyro_disco.fields.chains.state import Chains, random_labels
from tests.benchmarks.timing import threads
from tests.graphs import field_model, ising, run_mcmc
from tests.oracles import NaiveGraph, assert_counts_follow, assert_draws_follow

EDGES = [(0, 1), (1, 2), (2, 3), (3, 0), (0, 2), (4, 2)]


def potts_and_naive(kind, num_labels):
    rng = np.random.default_rng(0)
    unary = rng.normal(size=(5, num_labels)) * (kind != "flat")
    weights = rng.random(6) * 1.5
    if kind == "clamped":
        unary[1, 1:] = unary[3, 0] = np.inf
    if kind == "repelling":
        weights[2] = -1
    factors = [(pair, -w * np.eye(num_labels)) for pair, w in zip(EDGES, weights, strict=True)]
    graph = FactorGraph.potts(1.0, energies=unary, edges=EDGES, weights=weights)
    return graph, NaiveGraph(unary, factors)


def start(graph, num_chains):
    rng = np.random.default_rng(0)
    chains = Chains(graph._potentials(), num_chains, rng)
    chains.labels = random_labels(chains.potentials, num_chains, rng)
    return chains


@pytest.mark.parametrize("num_labels", [2, 3, 5])
@pytest.mark.parametrize("kind", ["flat", "unaries", "clamped"])
def test_cluster_moves_alone_match_enumeration(kind, num_labels):
    graph, naive = potts_and_naive(kind, num_labels)
    chains = start(graph, 20_000)
    before = chains.energies()
    changes = ClusterMoves(chains.potentials, 20_000).move(chains.raw_state, 30, 0, 0)
    assert_draws_follow(chains.labels[:, 0], naive)
    assert_allclose(before + changes, chains.potentials.energies(chains.labels), atol=1e-4)


@pytest.mark.parametrize("num_labels", [2, 3])
@pytest.mark.parametrize("kind", ["flat", "unaries", "clamped", "repelling"])
def test_clusters_between_sweeps_match_enumeration(kind, num_labels):
    graph, naive = potts_and_naive(kind, num_labels)
    chains = start(graph, 10_000)
    chains.energies()
    chains.mix(np.ones(30))
    assert_draws_follow(chains.labels[:, 0], naive)
    assert_allclose(chains.energies(), chains.potentials.energies(chains.labels), atol=1e-4)


def test_a_step_backwards_is_the_reverse_of_one_forwards():
    graph, _ = potts_and_naive("unaries", 2)
    count = 200_000
    tallies = []
    for backwards in (False, True):
        chains = start(graph, count)
        before = graph.sample((count,)).byte().numpy()
        chains.labels = before[:, None]
        chains.mix_once(backwards=backwards)
        codes = [labels @ 2 ** np.arange(5) for labels in (before, chains.labels[:, 0])]
        first, second = codes[::-1] if backwards else codes
        tallies.append(np.bincount(32 * first + second, minlength=1024))
    assert_counts_follow(tallies[0], tallies[0] + tallies[1], np.full(1024, 0.5))


def test_a_batch_may_mix_attraction_and_repulsion():
    logits = torch.randn(3, 3, 3)
    graph = FactorGraph.potts(torch.tensor([-0.7, 0.0, 2.5]), logits=logits)
    frequencies = graph.marginals("gibbs", num_chains=1000, num_sweeps=60).numpy()
    assert_counts_follow((1000 * frequencies).round(), 1000, graph.marginals().numpy())


def test_gibbs_weighs_two_frozen_phases_by_itself():
    graph = ising(6, 1.0, 0.02)
    options = {"num_samples": 1000, "warmup_steps": 50, "num_chains": 4}
    mcmc = run_mcmc(Gibbs(field_model), graph, runner=VectorizedMCMC, **options)
    assert diagnose(mcmc).converged
    assert abs(mcmc.draws["y"][..., 2, 2].mean() - graph.marginals()[2, 2, 1]) < 0.03


def test_draws_of_a_large_cold_field_have_onsagers_magnetisation():
    coupling = 0.5
    spins = 2.0 * ising(96, coupling, num_sweeps=200).sample((12,)) - 1
    inside = spins[:, 16:-16, 16:-16].mean((1, 2)).abs()
    assert abs(inside.mean() - (1 - np.sinh(2 * coupling) ** -4) ** 0.125) < 0.015


def test_clusters_become_rare_where_the_unaries_pin_them():
    intervals = []
    for strength in (0.01, 4.0):
        logits = strength * torch.eye(3)[torch.arange(80) // 30].expand(80, 80, 3)
        chains = start(FactorGraph.potts(1.0, logits=logits), 1)
        chains.mix(np.ones(100))
        intervals.append(chains._clusters._interval)
    assert intervals[0] == 1 < intervals[1]


def test_the_draws_do_not_depend_on_the_threads():
    graph = FactorGraph.potts(1.0, logits=0.01 * torch.randn(100, 100, 3))
    results = []
    for count in (1, 2):
        with threads(count):
            chains = start(graph, 4)
            chains.mix(np.ones(5))
            results.append(chains.labels)
    assert_array_equal(*results)

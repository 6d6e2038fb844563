import numpy as np
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import kstest

from pyro_disco import FactorGraph, Factors
from pyro_disco.fields.chains.bridges import Bridge
from pyro_disco.fields.compiled.noise import open_stream, uniform
from pyro_disco.fields.solvers.feasibility import start_chains
from pyro_disco.runtime.elementary import log
from pyro_disco.runtime.jit import compiled
from pyro_disco.runtime.simd import load, store, width_of
from tests.graphs import ising, random_graph, random_grid, random_grid_arrays
from tests.oracles import assert_counts_follow, assert_draws_follow

seeds = st.integers(0, 10**6)
WIDTH = width_of(8)


def final_states(graph, num_chains, num_draws=6000, num_sweeps=40):
    """Independent draws. The number of chains picks the loop, and copies make up the rest."""
    potentials = graph.expand((num_draws // num_chains,))._potentials(with_copies=True)
    chains = start_chains(potentials, num_chains, np.random.default_rng(0))
    chains.energies()
    chains.sweep(np.ones(num_sweeps))
    return chains.labels.reshape(-1, potentials.num_variables), chains.energies().ravel()


def check_sweeps(graph, naive, num_chains, **options):
    draws, energies = final_states(graph, num_chains, **options)
    assert_draws_follow(draws, naive)
    assert_allclose(energies, naive.energy(draws), atol=1e-3)


@pytest.mark.parametrize("num_chains", [1, 3, 5, 16, 21])
@given(seeds, st.integers(0, 2))
def test_binary_sweeps_match_enumeration(num_chains, seed, clamped):
    check_sweeps(*random_graph(seed, 5, 2, clamped=clamped, scale=0.5), num_chains)


@pytest.mark.parametrize("num_labels", [3, 7, 8, 9, 16, 17, 32, 33])
@pytest.mark.parametrize("clamped", [0, 1])
def test_label_counts_on_both_sides_of_the_vector_width(num_labels, clamped):
    check_sweeps(
        *random_graph(num_labels, 3, num_labels, clamped=clamped, forbidden=0.05),
        2,
        num_draws=30_000,
        num_sweeps=15,
    )


@given(seeds, st.sampled_from([(3,), (1, 2, 3), (2, 4)]), st.integers(2, 3), st.integers(0, 2))
def test_higher_order_sweeps_match_enumeration(seed, arities, num_labels, clamped):
    check_sweeps(
        *random_graph(seed, 4, num_labels, arities, clamped=clamped, scale=0.35), 2, num_draws=3000
    )


@given(seeds, st.sampled_from([(2,), (2, 3)]), st.integers(0, 1))
def test_hard_constraints_are_never_broken(seed, arities, clamped):
    graph, naive = random_graph(seed, 5, 3, arities, forbidden=0.4, clamped=clamped)
    draws, energies = final_states(graph, 10, num_draws=100)
    assert np.isfinite(naive.energy(draws)).all()
    assert_allclose(energies, naive.energy(draws), atol=1e-3)


@pytest.mark.parametrize(("num_labels", "num_chains"), [(2, 1), (2, 8), (3, 1)])
def test_grid_borders(num_labels, num_chains):
    graph, naive = random_grid(
        1, (2, 3), num_labels, [(0, 1), (1, -1), (-1, 0), (0, -2)], scale=0.5
    )
    check_sweeps(graph, naive, num_chains, num_draws=20_000)


@pytest.mark.parametrize("num_labels", [3, 4, 5, 8])
@pytest.mark.parametrize("clamped", [0, 1])
def test_products_match_enumeration(num_labels, clamped):
    """On copies of a small graph that make one large one, with short batches and two blocks."""
    graph, naive = random_graph(num_labels, 4, num_labels, clamped=clamped, scale=0.5)
    count = 12_001
    firsts = 4 * torch.arange(count)[:, None, None]
    factors = [
        Factors(
            (firsts + group.variables).flatten(0, 1),
            energies=group.tables.dense(),
            index=group.index.repeat(count),
        )
        for group in graph._factors
    ]
    copies = FactorGraph(energies=graph._unary.repeat(count, 1), factors=factors)
    chains = start_chains(copies._potentials(), 2, np.random.default_rng(0))
    chains.energies()
    chains.sweep(np.ones(25))
    assert chains._batches is not None
    assert_draws_follow(chains.labels.reshape(-1, 4), naive)
    assert_allclose(chains.energies(), copies._potentials().energies(chains.labels), atol=0.05)


@pytest.mark.parametrize("num_sweeps", [1, 20])
def test_a_bridge_weighs_its_ends_as_the_far_field_does(num_sweeps):
    couplings, unaries = [0.2, 0.9], torch.randn(2, 2, 2, 3) / 2
    weights = {(0, 1): torch.tensor([[1.0], [0.5]]), (1, 0): 1.0}
    near, far = (
        FactorGraph.potts(coupling, logits=unary, weights=weights)
        for coupling, unary in zip(couplings, unaries, strict=True)
    )
    ends = near._potentials(), far._potentials()
    bridge, ratios, firsts = Bridge(np.random.default_rng(0)), [], []
    for start in near.sample((3000,)).byte().numpy().reshape(-1, 1, 1, 4):
        end, heat = bridge.cross(*ends, start, num_sweeps)
        ratios.append(np.exp(ends[0].energies(start) - ends[1].energies(end) + heat).item())
        firsts.append(end[0, 0, 0] == 0)
    ratios = np.array(ratios) / float((far.log_partition() - near.log_partition()).exp())
    for values, expected in ((ratios, 1), (ratios * firsts, float(far.marginals()[0, 0, 0]))):
        assert abs(values.mean() - expected) < 4 * values.std() / len(values) ** 0.5 < 0.12


def test_256_labels_fit_and_more_are_refused():
    unary = torch.zeros(2, 256).index_fill(1, torch.tensor(255), -50.0)
    assert FactorGraph(energies=unary).marginals("gibbs")[:, 255].tolist() == [1, 1]
    with pytest.raises(ValueError, match="at most 256"):
        FactorGraph(energies=torch.zeros(2, 257)).marginals("gibbs")


@pytest.mark.parametrize("huge", [1e9, torch.finfo(torch.float32).max])
def test_huge_finite_energies_act_like_infinite_ones(huge):
    rng = np.random.default_rng(0)
    unary, table = rng.normal(size=(3, 2)) + 1e7, np.array([[huge, 0.3], [-0.2, 0.5]])
    graph = FactorGraph(energies=unary, factors=[Factors([[0, 1], [1, 2]], energies=table)])
    draws, energies = final_states(graph, 8)
    assert_counts_follow(draws.sum(0), len(draws), graph.marginals("exact")[:, 1].numpy())
    assert_allclose(energies, graph.energy(draws), rtol=1e-12)


@pytest.mark.parametrize(("num_labels", "num_chains"), [(2, 1), (2, 8), (3, 1)])
def test_one_large_image_gives_the_same_draws_at_any_thread_count(num_labels, num_chains):
    unary, pairs = random_grid_arrays(0, (260, 260), num_labels, [(0, 1), (1, 0), (20, -3)])
    graph, results = FactorGraph.grid(energies=unary, pair_energies=pairs), []
    for num_threads in (1, 3):
        torch.set_num_threads(num_threads)
        chains = start_chains(graph._potentials(), num_chains, np.random.default_rng(0))
        chains.energies()
        chains.sweep(np.ones(5))
        assert 1 < len(chains._turns) < 8
        assert_allclose(
            chains.energies()[:, 0], graph.energy(chains.labels.reshape(-1, 260, 260)), atol=0.05
        )
        results.append(chains.labels)
    assert np.array_equal(*results)


def test_a_large_ising_model_has_onsagers_energy():
    """At coupling 0.3, neighbours in the infinite lattice have a mean product of 0.35225."""
    spins = 2.0 * ising(300, 0.3, num_sweeps=60).sample((4,)) - 1
    assert (spins[:, 1:] * spins[:, :-1]).mean() == pytest.approx(0.35225, abs=0.008)


@pytest.mark.parametrize(("num_labels", "num_chains"), [(2, 2), (2, 11), (3, 4)])
def test_gibbs_marginals_match_enumeration(num_labels, num_chains):
    graph, naive = random_graph(3, 5, num_labels, clamped=1, scale=0.5)
    estimates = np.stack(
        [graph.marginals("gibbs", num_chains=num_chains, num_sweeps=300) for _ in range(16)]
    )
    assert (
        abs(estimates.mean(0) - naive.marginals()) <= 5 * estimates.std(0, ddof=1) / 4 + 1e-9
    ).all()


def test_seeding_pyro_fixes_the_draws():
    graph, draws = ising(40, 0.2, num_sweeps=5), []
    for seed in (1, 1, 2):
        pyro.set_rng_seed(seed)
        draws.append(graph.sample())
    assert torch.equal(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])


@compiled
def _noise_and_logs(values, logs, draws):
    for first in range(0, len(values), len(WIDTH)):
        store(logs, first, log(load(values, first, WIDTH)))
        for sweep in range(len(draws)):
            store(draws[sweep], first, uniform(open_stream(0, sweep, 0, 0), first, WIDTH))


def test_vector_noise_is_uniform_and_its_logarithm_is_accurate():
    values = np.append(np.geomspace(1e-8, 1e8, 2**16), 1 - 2.0 ** -np.arange(17, 25)).astype(
        np.float32
    )
    logs, draws = np.empty_like(values), np.empty((2, len(values)), np.float32)
    _noise_and_logs(values, logs, draws)
    assert_allclose(logs, np.log(values.astype(float)), rtol=1e-6)
    assert kstest(draws.ravel(), "uniform").pvalue > 1e-3
    correlations = np.corrcoef([draws[0, 1:], draws[0, :-1], draws[1, 1:]])[0, 1:]
    assert abs(correlations).max() < 4 / np.sqrt(len(values))

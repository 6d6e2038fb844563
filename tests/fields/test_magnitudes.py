"""Constants, huge and tiny energies, and float types change no answer, or are refused by name."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

from pyro_disco import (
    FactorGraph,
    Factors,
    Gibbs,
    ParallelTempering,
    SimulatedAnnealing,
    VectorizedMCMC,
    marginalized,
)
from tests.graphs import field_model, ising, run_mcmc
from tests.oracles import NaiveGraph, assert_counts_follow, assert_draws_follow

PAIRS = [(0, 1), (1, 2), (2, 3), (3, 0), (0, 2)]
NUM_CHAINS = 1000
FORMS = {
    "float32": lambda values: torch.tensor(values, dtype=torch.float32),
    "float64": torch.tensor,
    "numpy": np.asarray,
    "list": np.ndarray.tolist,
}


def eighths(seed, num_labels):
    """Energies that float32 holds exactly, even beside a million."""
    rng = np.random.default_rng(seed)
    unary = rng.integers(-12, 12, (4, num_labels)) / 8
    tables = rng.integers(-6, 6, (len(PAIRS), num_labels, num_labels)) / 8
    return unary, tables


def build(unary, tables, form=np.asarray):
    return FactorGraph(energies=form(unary), factors=[Factors(PAIRS, energies=form(tables))])


def oracle(unary, tables):
    return NaiveGraph(unary, list(zip(PAIRS, tables, strict=True)))


def last_draws(kernel, *arguments, num_chains=NUM_CHAINS):
    options = {"num_samples": 1, "warmup_steps": 40, "num_chains": num_chains}
    return run_mcmc(kernel, *arguments, runner=VectorizedMCMC, **options).draws["y"][:, 0]


def assert_every_sampler_follows(graph, naive):
    assert_allclose(graph.marginals("exact"), naive.marginals(), atol=1e-6)
    assert_draws_follow(graph.sample((NUM_CHAINS,)), naive)
    assert_draws_follow(last_draws(Gibbs(field_model), graph), naive)
    assert_draws_follow(last_draws(ParallelTempering(field_model, 3, 2.0), graph), naive)
    frequencies = graph.marginals("gibbs", num_chains=NUM_CHAINS, num_sweeps=40).numpy()
    assert_counts_follow((NUM_CHAINS * frequencies).round(), NUM_CHAINS, naive.marginals())
    likeliest = naive.labellings()[naive.probabilities().argmax()]
    assert_allclose(graph.log_prob(likeliest).exp(), naive.probabilities().max(), 1e-5)
    stand_in = graph.pseudolikelihood().log_prob(likeliest)
    assert_allclose(stand_in, naive.pseudolikelihood(likeliest), atol=1e-4)


def assert_every_minimiser_finds(graph, naive):
    for method in ("exact", "anneal", "trws"):
        best = graph.map(method, num_chains=16, num_sweeps=100)
        is_proved = best.lower_bound == best.energy
        assert best.lower_bound <= best.energy
        if method != "trws" or is_proved:
            assert naive.energy(best.labels.numpy()) == naive.minimum()


@settings(max_examples=10)
@given(
    st.integers(0, 10**6),
    st.integers(2, 3),
    st.sampled_from([-1e6, 1e4, 1e6]),
    st.sampled_from(sorted(FORMS)),
)
def test_a_constant_changes_no_solvers_answer(seed, num_labels, shift, form):
    pyro.set_rng_seed(seed)
    unary, tables = eighths(seed, num_labels)
    graph = build(unary + shift, tables - shift / 2, FORMS[form])
    naive = oracle(unary, tables)
    assert_every_sampler_follows(graph, naive)
    assert_every_minimiser_finds(graph, naive)
    annealed = last_draws(SimulatedAnnealing(field_model), graph, num_chains=16)
    assert naive.energy(annealed).min() == naive.minimum()


@pytest.mark.parametrize("shift", [-1e12, 1e6])
def test_a_constant_only_moves_the_log_partition(shift):
    unary, tables = eighths(0, 3)
    graph = build(unary + shift, tables)
    expected = oracle(unary, tables).log_partition()
    assert_allclose(graph.log_partition() + 4 * shift, expected, atol=1e-3)
    estimate = graph.estimate_log_partition(num_chains=500, num_sweeps=100)
    assert abs(estimate.value + 4 * shift - expected) < 4 * estimate.stderr + 1e-3


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.sampled_from([-60, -20, 20, 50]), st.sampled_from(sorted(FORMS)))
def test_a_scale_changes_no_minimum(seed, exponent, form):
    pyro.set_rng_seed(seed)
    unary, tables = eighths(seed, 3)
    scale = 2.0**exponent
    graph = build(scale * unary, scale * tables, FORMS[form])
    assert_every_minimiser_finds(graph, oracle(unary, tables))


def test_a_constant_does_not_close_the_gap_of_a_frustrated_grid():
    rng = np.random.default_rng(0)
    tables = np.array([-1.0, 1.0])[:, None, None] * (2 * np.eye(2) - 1)
    pairs = {offset: (tables, rng.integers(2, size=(30, 30))) for offset in [(0, 1), (1, 0)]}
    unary = rng.integers(-2, 3, (30, 30, 2)) / 16
    plain = FactorGraph.grid(energies=unary, pair_energies=pairs)
    shifted = FactorGraph.grid(energies=unary + 1e6, pair_energies=pairs)
    assert plain.energy(shifted.map().labels) < 0.98 * plain.map().energy < 0


@pytest.mark.parametrize("form", ["float32", "list"])
@pytest.mark.parametrize("logit", [1e9, 1e16, 1e20])
def test_a_huge_logit_acts_as_a_clamp(logit, form):
    unary, tables = eighths(1, 2)
    unary[0] = 0, -logit
    graph = build(unary, tables, FORMS[form])
    unary[0] = np.inf, 0
    assert_every_sampler_follows(graph, oracle(unary, tables))
    assert_every_minimiser_finds(graph, oracle(unary, tables))


def torn(penalty, form):
    """The middle variable's neighbours are clamped apart, so it pays one penalty either way."""
    unary = np.array([[0, 0], [0, -1.5], [0, 0]])
    agree = Factors([[0, 1], [1, 2]], energies=form(penalty * (1 - np.eye(2))))
    return FactorGraph(energies=form(unary), factors=[agree]).clamp([0, -1, 1])


@pytest.mark.parametrize("form", ["float32", "numpy"])
def test_penalties_that_cancel_leave_the_unary(form):
    graph = torn(1e9, FORMS[form])
    assert_allclose(graph.marginals()[1, 1], expit(1.5), 1e-5)
    for kernel in (Gibbs(field_model), ParallelTempering(field_model, 3, 2.0)):
        count = last_draws(kernel, graph)[:, 1].sum()
        assert_counts_follow(np.array(count), NUM_CHAINS, expit(1.5))
    assert last_draws(SimulatedAnnealing(field_model), graph, num_chains=8)[:, 1].all()
    for method in ("exact", "trws", "anneal"):
        assert graph.map(method).labels.tolist() == [0, 1, 1]
    assert_allclose(graph.pseudolikelihood().log_prob([0, 1, 1]).exp(), expit(1.5), 1e-5)


@pytest.mark.parametrize(
    "solve",
    [
        FactorGraph.marginals,
        FactorGraph.sample,
        lambda graph: graph.marginals("gibbs"),
        lambda graph: graph.map("trws"),
        lambda graph: last_draws(Gibbs(field_model), graph, num_chains=2),
    ],
)
def test_penalties_that_even_float64_cannot_cancel_are_refused(solve):
    with pytest.raises(ValueError, match="Huge energies conflict"):
        solve(torn(1e20, np.asarray))


def test_factors_of_one_variable_cancel_too():
    tables = torch.tensor([[1e9, 0], [0, 1e9]])
    graph = FactorGraph(
        logits=torch.tensor([[0, 1.5]]), factors=[Factors([[0], [0]], energies=tables)]
    )
    assert_allclose(graph.marginals()[0, 1], expit(1.5), 1e-5)


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_long_integers_keep_their_last_digit(form):
    graph = FactorGraph(energies=form([[10**8, 10**8 + 1]]))
    assert_allclose(graph.marginals()[0, 0], expit(1))
    with pytest.raises(ValueError, match="float64 cannot tell apart"):
        FactorGraph(energies=form([[2**60, 2**60 + 1]]))


def coin(constant, dtype=torch.float32):
    y = pyro.sample("y", FactorGraph(logits=torch.zeros(1, 2)))
    pyro.factor("evidence", (constant + 1.5 * y.to(dtype)).sum())


@pytest.mark.parametrize(("constant", "dtype"), [(-1e6, torch.float32), (1e12, torch.float64)])
def test_a_constant_in_a_likelihood_changes_nothing(constant, dtype):
    count = last_draws(Gibbs(coin), constant, dtype).sum()
    assert_counts_follow(np.array(count), NUM_CHAINS, expit(1.5))


def beside_a_latent(constant):
    pyro.sample("loc", dist.Normal(0.0, 1.0))
    coin(constant)


def summed_out(constant):
    model = marginalized(coin)
    for _ in range(50):
        pyro.poutine.trace(model).get_trace(constant)


@pytest.mark.parametrize(
    "run",
    [
        lambda constant: last_draws(Gibbs(coin), constant, num_chains=2),
        lambda constant: VectorizedMCMC(Gibbs(beside_a_latent), 1).run(constant),
        summed_out,
    ],
)
def test_a_likelihood_that_its_own_floats_have_rounded_away_is_refused(run):
    with pytest.raises(ValueError, match=r"site 'evidence' .* compute it in float64"):
        run(-1e9)


def test_a_start_so_far_off_that_floats_round_the_labels_away_is_no_fault():
    def model():
        loc = pyro.sample("loc", dist.Normal(0.0, 1e4))
        y = pyro.sample("y", FactorGraph(logits=torch.zeros(1, 2)))
        normal = dist.Normal(loc + 1e-3 * y, 1.0)
        pyro.sample("x", normal.to_event(1), obs=torch.zeros(1))

    mcmc = VectorizedMCMC(Gibbs(model), 5, warmup_steps=40, initial_params={"loc": 5e3})
    mcmc.run()
    assert abs(mcmc.draws["loc"]).max() < 5


def test_a_constant_hides_no_coupling():
    def model():
        y = pyro.sample("y", FactorGraph(logits=torch.zeros(2, 2)))
        pyro.factor("both", -1e6 + 1.5 * y.prod().float())

    mcmc = VectorizedMCMC(Gibbs(model), 3000, warmup_steps=50)
    mcmc.run()
    both = mcmc.draws["y"].all(-1).mean()
    assert both == pytest.approx(np.exp(1.5) / (3 + np.exp(1.5)), abs=0.05)


@pytest.mark.parametrize("side", [2, 40])
def test_an_empty_batch_gives_empty_results(side):
    logits = torch.zeros(0, side, side, 3, requires_grad=True)
    graph = FactorGraph.grid(
        logits=logits, pair_energies={(0, 1): torch.eye(3), (1, 0): torch.eye(3)}
    )
    labels = graph.sample()
    assert labels.shape == graph.clamp(labels).map().labels.shape == (0, side, side)
    assert graph.marginals().shape == graph.marginals("gibbs").shape == logits.shape
    totals = [
        graph.energy(labels),
        graph.log_prob(labels),
        graph.pseudolikelihood().log_prob(labels),
    ]
    assert {total.shape for total in (*totals, graph.log_partition())} == {(0,)}
    sum(totals).sum().backward()
    assert logits.grad.shape == logits.shape
    assert_array_equal(ising(2, 0.1).sample((0,)).shape, (0, 2, 2))


def test_an_empty_field_under_a_kernel_is_refused():
    def model():
        pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", FactorGraph(logits=torch.zeros(0, 3, 2)))

    with pytest.raises(ValueError, match="empty batch"):
        last_draws(Gibbs(model), num_chains=2)

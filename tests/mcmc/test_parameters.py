"""Posteriors of continuous latents by each route, against quadrature over enumerated labels."""

import warnings
from types import SimpleNamespace

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC

from pyro_disco import FactorGraph, Gibbs, ParallelTempering, VectorizedMCMC, diagnose, to_arviz
from pyro_disco.mcmc.blocks import continuous, normalisers, surrogate
from pyro_disco.mcmc.model import routes
from pyro_disco.mcmc.model.bound import BoundModel
from tests.benchmarks.parameters import segmentation
from tests.benchmarks.timing import threads
from tests.graphs import run_mcmc
from tests.mcmc.test_composition import BONDS, IMAGE, MEANS, STATES, assert_mean, sample

AGREEMENTS = (BONDS + 12) / 2
LABELS = torch.tensor([[1, 1, 0], [1, 1, 0], [1, 0, 0]])


@pytest.fixture
def always_exchange(monkeypatch):
    monkeypatch.setattr(routes, "_ENTRIES_PER_SQUARED_PARAMETER", 0)


def assert_moments(draws, grid, log_weights):
    weights = log_weights.flatten().softmax(0)
    mean = weights @ grid.flatten()
    assert_mean(draws, mean)
    assert_mean((draws - mean) ** 2, weights @ (grid.flatten() - mean) ** 2)


def observed(labels, mask=True):
    coupling = pyro.sample("coupling", dist.Normal(0.0, 1.0))
    bias = pyro.sample("bias", dist.Normal(0.0, 0.5))
    logits = torch.stack([0 * bias, bias]).expand(*labels.shape[-2:], 2)
    with pyro.plate("images", len(labels)), poutine.mask(mask=mask):
        pyro.sample("z", FactorGraph.potts(coupling, logits=logits), obs=labels)


def test_exchange_matches_quadrature_for_observed_fields(always_exchange):
    couplings, biases = torch.meshgrid(*[torch.linspace(-3, 3, 100)] * 2, indexing="ij")
    scores = couplings[..., None] * AGREEMENTS + biases[..., None] * STATES.sum((1, 2))
    log_probs = scores.log_softmax(-1)
    numbers = [int((labels == STATES).flatten(1).all(1).nonzero()) for labels in (LABELS, LABELS.T)]
    log_weights = log_probs[..., numbers].sum(-1) - couplings**2 / 2 - 2 * biases**2

    labels = torch.stack([LABELS, LABELS.T, 0 * LABELS])
    draws = sample(Gibbs(observed), labels, torch.arange(3) < 2, num_samples=300, warmup_steps=40)
    assert_moments(draws["coupling"], couplings, log_weights)
    assert_moments(draws["bias"], biases, log_weights)


def hidden(side=3):
    coupling = pyro.sample("coupling", dist.Uniform(0.0, 2.0))
    scale = pyro.sample("scale", dist.LogNormal(-0.5, 0.3))
    z = pyro.sample("z", FactorGraph.potts(coupling, logits=torch.zeros(side, side, 2)))
    pyro.sample("x", dist.Normal(MEANS[z[:3, :3]], scale).to_event(2), obs=IMAGE)


def posterior_of_hidden():
    couplings, logs = torch.linspace(0.01, 1.99, 100), torch.linspace(-2, 1, 80)
    priors = (couplings[:, None] * AGREEMENTS).softmax(1)
    likelihoods = dist.Normal(MEANS[STATES], logs.exp().view(-1, 1, 1, 1)).log_prob(IMAGE)
    log_weights = (priors.double() @ likelihoods.sum((2, 3)).double().exp().T).log().float()
    grids = torch.meshgrid(couplings, logs.exp(), indexing="ij")
    return *grids, log_weights + dist.Normal(-0.5, 0.3).log_prob(logs)


@pytest.mark.parametrize("route", [pytest.param("exact", marks=pytest.mark.long), "exchange"])
def test_a_hidden_field_matches_quadrature(route, request):
    if route == "exchange":
        request.getfixturevalue("always_exchange")
    couplings, scales, log_weights = posterior_of_hidden()
    draws = sample(Gibbs(hidden), num_samples=400, warmup_steps=60)
    assert_moments(draws["coupling"], couplings, log_weights)
    assert_moments(draws["scale"], scales, log_weights)


@pytest.mark.parametrize("route", [pytest.param("exact", marks=pytest.mark.long), "exchange"])
def test_collapsed_moves_take_over_a_field_with_gaps_and_match_quadrature(route, request):
    if route == "exchange":
        request.getfixturevalue("always_exchange")
    couplings, biases = torch.meshgrid(*[torch.linspace(-4, 4, 100)] * 2, indexing="ij")
    scores = couplings[..., None] * AGREEMENTS + biases[..., None] * STATES.sum((1, 2))
    labels = torch.tensor([[1, 1, -1], [1, -1, 0], [-1, 0, 0]])
    fits = ((labels == STATES) | (labels < 0)).flatten(1).all(1)
    log_weights = scores.log_softmax(-1)[..., fits].logsumexp(-1) - couplings**2 / 2 - 2 * biases**2

    options = {"runner": VectorizedMCMC, "num_samples": 1000, "warmup_steps": 60}
    mcmc = run_mcmc(Gibbs(observed), labels[None], **options)
    assert mcmc.diagnostics()["collapsed_acceptance_rate"]["chain 0"] > 0.4
    draws = mcmc.get_samples(group_by_chain=True)
    assert_moments(draws["coupling"], couplings, log_weights)
    assert_moments(draws["bias"], biases, log_weights)


@pytest.mark.long
def test_ordered_means_do_not_merge():
    truth = torch.bucketize(torch.arange(32), torch.tensor([2, 16])).expand(32, 32)
    means = torch.tensor([-1.0, 0.3, 2.0])
    image = torch.normal(means[truth], 0.4)
    options = {"num_samples": 1, "warmup_steps": 100, "num_chains": 4}
    mcmc = run_mcmc(Gibbs(segmentation), image, True, runner=VectorizedMCMC, **options)
    assert (abs(mcmc.get_samples()["means"] - means) < 0.3).all()


def test_a_narrow_strip_matches_elimination(always_exchange):
    flat = torch.zeros(60, 4, 2)
    labels = FactorGraph.potts(0.9, logits=flat).sample()

    def model():
        coupling = pyro.sample("coupling", dist.Uniform(0.0, 2.0))
        pyro.sample("z", FactorGraph.potts(coupling, logits=flat), obs=labels)

    couplings = torch.linspace(0.4, 1.5, 100)
    log_weights = FactorGraph.potts(couplings, logits=flat).log_prob(labels)
    mcmc = run_mcmc(Gibbs(model), runner=MCMC, num_samples=400, warmup_steps=40)
    assert_moments(mcmc.get_samples(group_by_chain=True)["coupling"], couplings, log_weights)
    assert "z" in to_arviz(mcmc).observed_data


@pytest.mark.parametrize(("side", "parameters"), [(3, []), (15, ["coupling"]), (40, ["coupling"])])
def test_exact_inference_is_the_route_only_where_it_is_quick(side, parameters):
    model = BoundModel(hidden, (side,), {})
    assert routes.choose_routes(model, model.run({})).parameters == parameters


def frozen(side):
    """Two phases that single sites cannot cross, in a table that is no Potts table."""
    bias = pyro.sample("bias", dist.Normal(0.0, 0.01))
    table = torch.tensor([[-6.0, 0.0], [0.1, -6.0]])
    logits = torch.stack([0 * bias, bias]).expand(side, side, 2)
    graph = FactorGraph.grid(logits=logits, pair_energies={(0, 1): table, (1, 0): table})
    pyro.sample("z", graph, obs=torch.ones(side, side))


def test_inner_chains_that_do_not_mix_are_refused(monkeypatch):
    monkeypatch.setattr(normalisers, "MOST_TEST_STEPS", 128)
    with pytest.raises(ValueError, match="inner chains on the field 'z' do not mix"):
        run_mcmc(Gibbs(frozen), 30, runner=VectorizedMCMC, num_samples=20, warmup_steps=0)


def test_a_stored_run_whose_inner_chains_did_not_mix_still_fails():
    data = to_arviz({"bias": torch.randn(2, 500)}, posterior_predictive=torch.zeros(1000))
    data = SimpleNamespace(posterior=data.posterior, sample_stats=data.posterior_predictive)
    data.sample_stats["inner_chains_mix"] = data.sample_stats["y"] > 0
    assert "inner chains" in str(diagnose(data))


def test_exact_draws_replace_inner_chains_that_do_not_mix(always_exchange, monkeypatch):
    monkeypatch.setattr(normalisers, "MOST_TEST_STEPS", 128)
    drawn = []
    draw = normalisers.Exact.sample
    monkeypatch.setattr(normalisers.Exact, "sample", lambda *args: drawn.append(1) or draw(*args))
    sample(Gibbs(frozen), 4, num_samples=2, warmup_steps=0)
    assert len(drawn) == 6


def test_a_scaled_large_field_is_refused():
    with pytest.raises(ValueError, match="Remove the scale"):
        sample(Gibbs(poutine.scale(observed, scale=0.5)), torch.zeros(1, 40, 40))


FIELD = FactorGraph.potts(0.6, logits=torch.tensor([0.3, 0.0]).expand(3, 3, 2))


def contrast():
    size = pyro.sample("size", dist.LogNormal(0.0, 0.5))
    z = pyro.sample("z", FIELD)
    pyro.sample("x", dist.Normal(size * z, 0.8).to_event(2), obs=IMAGE)


def test_the_surrogate_matches_quadrature(monkeypatch):
    """On nine pixels the surrogate is poor, so its correction has much to do."""
    monkeypatch.setattr(surrogate, "_LEAST_ACCEPTANCE", 0)
    monkeypatch.setattr(continuous, "_LEAST_RATE_IN_TRIALS", 0)
    monkeypatch.setattr(continuous, "_NUTS_INTERVALS", {0: 50})
    monkeypatch.setattr(continuous, "_LEAST_RATE", 0)
    steps = []
    step = surrogate._Surrogate.step
    monkeypatch.setattr(surrogate._Surrogate, "step", lambda *args: steps.append(1) or step(*args))
    logs = torch.linspace(-2.5, 2, 200)
    likelihoods = dist.Normal(logs.exp().view(-1, 1, 1, 1) * STATES, 0.8).log_prob(IMAGE)
    joint = FIELD.log_prob(STATES) + likelihoods.sum((2, 3)) - 2 * logs[:, None] ** 2

    draws = sample(Gibbs(contrast), num_samples=2500, warmup_steps=80)
    assert len(steps) > 2000
    assert_moments(draws["size"], logs.exp(), joint.logsumexp(1))
    assert_mean(draws["z"], torch.tensordot(joint.logsumexp(0).softmax(0), STATES.float(), 1))


def test_a_funnel_is_left_to_nuts():
    def funnel():
        log_scale = pyro.sample("log_scale", dist.Normal(0.0, 3.0))
        pyro.sample("effects", dist.Normal(torch.zeros(8), log_scale.exp()).to_event(1))
        pyro.sample("z", FIELD)

    mcmc = run_mcmc(Gibbs(funnel), runner=VectorizedMCMC, num_samples=4, warmup_steps=40)
    assert mcmc.diagnostics()["n_steps"]["chain 0"][-4:].mean() > 1


def two_signs():
    """The data fit a shift of 1 with one phase, and of −1 with the other."""
    shift = pyro.sample("shift", dist.Normal(0.3, 1.0))
    z = pyro.sample("z", FactorGraph.potts(2.0, logits=torch.zeros(2, 2, 2)))
    pyro.sample("x", dist.Normal(shift * (2 * z - 1), 0.4).to_event(2), obs=torch.ones(2, 2))


@pytest.mark.long
def test_tempering_weighs_modes_that_need_labels_and_latents_to_move_together():
    states = STATES[:, :2, :2].unique(dim=0)
    shifts = torch.linspace(-3, 3, 300)
    prior = FactorGraph.potts(2.0, logits=torch.zeros(2, 2, 2)).log_prob(states)
    means = shifts.view(-1, 1, 1, 1) * (2 * states - 1)
    joint = prior + dist.Normal(means, 0.4).log_prob(torch.ones(2, 2)).sum((2, 3))
    log_weights = joint.logsumexp(1) + dist.Normal(0.3, 1.0).log_prob(shifts)

    kernel = ParallelTempering(two_signs, num_temperatures=4, max_temperature=20)
    draws = sample(kernel, num_samples=300, warmup_steps=64)["shift"]
    assert (draws.sign().diff() != 0).sum() > 10
    assert_moments(draws, shifts, log_weights)


@pytest.mark.parametrize("route", ["exact", pytest.param("exchange", marks=pytest.mark.long)])
def test_tempering_keeps_the_posterior_of_a_coupling(route, request):
    if route == "exchange":
        request.getfixturevalue("always_exchange")
    couplings, scales, log_weights = posterior_of_hidden()
    kernel = ParallelTempering(hidden, num_temperatures=2, max_temperature=2.5)
    draws = sample(kernel, num_samples=200, warmup_steps=40)
    assert_moments(draws["coupling"], couplings, log_weights)
    assert_moments(draws["scale"], scales, log_weights)


def test_chains_draw_the_same_in_processes_as_in_turns():
    runs = []
    for count in (1, 2):
        pyro.set_rng_seed(0)
        with threads(count):
            options = {"num_samples": 25, "warmup_steps": 10, "num_chains": 3}
            kernel = Gibbs(contrast, nuts_options={"max_tree_depth": 2})
            runs.append(run_mcmc(kernel, runner=VectorizedMCMC, **options))
    for name in ("size", "z"):
        assert (runs[0].draws[name] == runs[1].draws[name]).all()
    for name in ("mean_acceptance_rate", "divergences"):
        assert runs[0].diagnostics()[name] == runs[1].diagnostics()[name]


def test_a_chains_warnings_and_errors_reach_the_user_from_its_process():
    calls = []

    def model():
        contrast()
        calls.append(1)
        if len(calls) == 300:
            warnings.warn("late", stacklevel=1)
        if len(calls) == 350:
            raise KeyError("later")

    with (
        threads(2),
        pytest.warns(UserWarning, match="late"),
        pytest.raises(KeyError, match="later"),
    ):
        sample(Gibbs(model), num_chains=2)

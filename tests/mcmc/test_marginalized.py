"""Summing fields out: against enumeration, and past the budget against the exact sum."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoNormal
from torch.testing import assert_close

from pyro_disco import FactorGraph, marginalized
from pyro_disco.mcmc.summing import field as summing
from tests.graphs import run_mcmc
from tests.mcmc.test_composition import FIELD, IMAGE, LIKELIHOODS, MEANS, STATES, gaussian
from tests.mcmc.test_composition import hidden as under
from tests.mcmc.test_parameters import assert_moments, hidden, posterior_of_hidden


def log_density(model, values, *arguments):
    return poutine.trace(poutine.condition(model, values)).get_trace(*arguments).log_prob_sum()


def by_enumeration(model, values):
    return torch.stack([log_density(model, values | {"z": z}) for z in STATES]).logsumexp(0)


@pytest.mark.parametrize("name", ["plates", "holes", "weighted views", "some pixels", "hard"])
def test_its_density_is_the_sum_over_all_labellings(name):
    model = under(LIKELIHOODS[name], FactorGraph.potts(0.5, logits=torch.zeros(3, 3, 2)))
    with pyro.validation_enabled(False):
        assert_close(log_density(marginalized(model), {}), by_enumeration(model, {}))


def test_its_gradient_is_that_of_the_sum():
    values = {"coupling": torch.tensor(0.7), "scale": torch.tensor(0.9)}
    inputs = [value.requires_grad_() for value in values.values()]
    totals = log_density(marginalized(hidden), values), by_enumeration(hidden, values)
    assert_close(*totals)
    assert_close(*(torch.autograd.grad(total, inputs) for total in totals), atol=1e-4, rtol=0)


def test_nuts_matches_quadrature():
    couplings, scales, log_weights = posterior_of_hidden()
    kernel = NUTS(marginalized(hidden), max_tree_depth=2)
    draws = run_mcmc(kernel, num_samples=150, warmup_steps=30).get_samples(group_by_chain=True)
    assert_moments(draws["coupling"], couplings, log_weights)
    assert_moments(draws["scale"], scales, log_weights)


IMAGES = torch.stack([IMAGE, IMAGE.T, 2 - IMAGE, IMAGE.flip(0)])


def in_a_plate(subsample=None):
    coupling = pyro.sample("coupling", dist.Normal(0.5, 0.3))
    with pyro.plate("images", 4, subsample=subsample) as rows:
        z = pyro.sample("z", FactorGraph.potts(coupling, logits=torch.zeros(3, 3, 2)))
        gain = pyro.sample("gain", dist.Normal(2.0, 0.5))
        pyro.sample("x", dist.Normal(gain[..., None, None] * z, 1.0).to_event(2), obs=IMAGES[rows])
    pyro.sample("other", dist.Normal(coupling, 1.0), obs=torch.tensor(0.3))


@pytest.mark.parametrize("vectorize", [False, True])
@pytest.mark.parametrize("rows", [[0, 1, 2, 3], [2, 0]])
def test_the_elbo_is_right_with_particles_and_subsamples(rows, vectorize):
    subsample = torch.tensor(rows)

    def guide(subsample):
        pyro.sample("coupling", dist.Delta(torch.tensor(0.4)))
        with pyro.plate("images", 4, subsample=subsample):
            pyro.sample("gain", dist.Delta(torch.tensor(1.5)))

    prior = FactorGraph.potts(0.4, logits=torch.zeros(3, 3, 2)).log_prob(STATES)
    likelihoods = dist.Normal(1.5 * STATES, 1.0).log_prob(IMAGES[rows, None]).sum((2, 3))
    by_image = (prior + likelihoods).logsumexp(1) + dist.Normal(2.0, 0.5).log_prob(
        torch.tensor(1.5)
    )
    expected = 4 * by_image.mean() + dist.Normal(0.5, 0.3).log_prob(torch.tensor(0.4))
    expected += dist.Normal(0.4, 1.0).log_prob(torch.tensor(0.3))
    elbo = Trace_ELBO(num_particles=3, vectorize_particles=vectorize)
    assert -elbo.loss(marginalized(in_a_plate), guide, subsample) == pytest.approx(
        float(expected), 1e-5
    )


def test_fields_with_their_own_data_are_summed_one_by_one():
    def model():
        for name, image in (("a", IMAGE), ("b", IMAGE[:2])):
            z = pyro.sample(name, FactorGraph.potts(0.5, logits=torch.zeros(*image.shape, 2)))
            pyro.sample(f"{name}_x", dist.Normal(MEANS[z], 1.0).to_event(2), obs=image)

    expected = 0
    for image in (IMAGE, IMAGE[:2]):
        logits = dist.Normal(MEANS, 1.0).log_prob(image[..., None])
        expected += FactorGraph.potts(0.5, logits=logits).log_partition()
        expected -= FactorGraph.potts(0.5, logits=0 * logits).log_partition()
    assert_close(log_density(marginalized(model), {}), expected)


def test_it_follows_data_that_change_which_pixel_a_term_reads():
    def model(order):
        z = pyro.sample("z", FIELD).flatten()[order]
        pyro.sample("x", dist.Normal(MEANS[z], 1.0), obs=IMAGE.flatten())

    summed = marginalized(model)
    for order in (torch.arange(9), torch.randperm(9)):
        assert_close(log_density(summed, {}, order), log_density(marginalized(model), {}, order))


def test_a_parameter_leaves_a_start_at_which_the_labels_have_no_effect():
    def model():
        effect = pyro.param("effect", torch.tensor(0.0))
        pyro.sample("x", dist.Normal(effect * pyro.sample("z", FIELD), 1.0).to_event(2), obs=IMAGE)

    SVI(marginalized(model), lambda: None, pyro.optim.SGD({"lr": 0.1}), Trace_ELBO()).step()
    assert pyro.param("effect") > 0.1


def strip(image, **options):
    coupling = pyro.sample("coupling", dist.Uniform(0.0, 2.0))
    gain = pyro.sample("gain", dist.LogNormal(0.0, 1.0))
    graph = FactorGraph.potts(coupling, logits=torch.zeros(*image.shape, 2), **options)
    z = pyro.sample("z", graph)
    pyro.sample("x", dist.Normal(gain * z, 0.7).to_event(2), obs=image)


def test_persistent_chains_find_the_exact_optimum(monkeypatch):
    image = torch.normal(2.0 * FactorGraph.potts(0.8, logits=torch.zeros(80, 4, 2)).sample(), 0.7)

    def fit(num_steps, **options):
        pyro.clear_param_store()
        model = marginalized(strip)
        guide = AutoDelta(model)
        optimiser = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.03 ** (1 / num_steps)})
        svi = SVI(model, guide, optimiser, Trace_ELBO())
        for _ in range(num_steps):
            svi.step(image, **options)
        return guide.median()

    exact = fit(80)
    monkeypatch.setattr(summing, "_is_within_budget", lambda graph: False)
    assert_close(fit(200, num_sweeps=20), exact, atol=0.05, rtol=0)


def test_past_the_budget_only_svi_may_use_it_and_must_ask():
    image = torch.randn(40, 40)
    with pytest.raises(ValueError, match=r"too large to sum out exactly.*use Gibbs"):
        run_mcmc(NUTS(marginalized(strip)), image, num_samples=2)
    model = marginalized(strip)
    svi = SVI(model, AutoNormal(model), pyro.optim.Adam({}), Trace_ELBO())
    for _ in range(2):
        with pytest.raises(ValueError, match=r"no ELBO.*num_sweeps="):
            svi.step(image)


def test_a_latent_field_under_an_automatic_guide_or_nuts_names_the_way_out():
    with pytest.raises(ValueError, match=r"marginalized\(model\)"):
        SVI(hidden, AutoNormal(hidden), pyro.optim.Adam({}), Trace_ELBO()).step()
    with pytest.raises(ValueError, match=r"marginalized\(model\)"):
        run_mcmc(NUTS(hidden), num_samples=2)


def test_nothing_that_follows_the_labels_leaves_it():
    def likelihood(z):
        gaussian(z)
        pyro.deterministic("area", z.sum())
        pyro.deterministic("constant", MEANS)

    assert set(Predictive(marginalized(under(likelihood)), num_samples=1)()) >= {"constant"}
    assert "area" not in Predictive(marginalized(under(likelihood)), num_samples=1)()


@pytest.mark.parametrize(
    ("likelihood", "message"),
    [
        (lambda z: pyro.sample("x", dist.Normal(MEANS[z], 1.0)), "has no data of its own"),
        (lambda z: pyro.factor("edges", 1.0 * (z[1:] != z[:-1])), "'edges' couples"),
        (lambda z: gaussian(z * pyro.sample("w", FIELD)), "several fields at once"),
    ],
)
def test_what_cannot_be_summed_is_refused(likelihood, message):
    with pytest.raises(ValueError, match=message):
        marginalized(under(likelihood))()

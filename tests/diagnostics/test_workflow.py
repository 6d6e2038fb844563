"""From any run to LOO and the plots."""

import arviz
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide
from pyro.infer.reparam import LocScaleReparam

from pyro_disco import (
    FactorGraph,
    Gibbs,
    Implicit,
    VectorizedMCMC,
    diagnose,
    plots,
    scored,
    to_arviz,
)
from tests.graphs import field_model, ising, run_mcmc

IS_OLD = arviz.__version__.startswith("0.")
Y = torch.tensor([[0.3, -1.0], [1.2, 0.4], [2.0, 0.1], [-0.5, 0.7]])


def ordinary(y):
    scale = pyro.sample("scale", dist.LogNormal(0.0, 0.3))
    pyro.deterministic("variance", scale**2)
    with pyro.plate("rows", 4):
        loc = pyro.sample("loc", dist.Normal(0.0, scale))
        pyro.sample("y", dist.Normal(loc[..., None], 1.0).to_event(1), obs=y)


def short(kernel, *args, runner=MCMC, num_samples=25):
    options = {"num_samples": num_samples, "warmup_steps": 20, "num_chains": 2}
    return run_mcmc(kernel, *args, runner=runner, **options)


@pytest.fixture(scope="module", params=[MCMC, VectorizedMCMC])
def run(request):
    pyro.set_rng_seed(0)
    return short(NUTS(ordinary, max_tree_depth=3), Y, runner=request.param)


def test_the_log_likelihood_and_density_are_the_models(run):
    data = to_arviz(run, log_likelihood=True)
    scale, loc = (torch.tensor(data.posterior[name].to_numpy()) for name in ("scale", "loc"))
    expected = dist.Normal(loc[..., None], 1.0).log_prob(Y).sum(-1)
    assert_allclose(data.log_likelihood["y"], expected, rtol=1e-5)
    assert data.log_likelihood["y"].dims == ("chain", "draw", "rows")
    prior = dist.Normal(0.0, 0.3).log_prob(scale.log())
    prior += dist.Normal(0.0, scale[..., None]).log_prob(loc).sum(-1)
    assert_allclose(data.sample_stats["lp"], prior + expected.sum(-1), rtol=1e-4)
    assert_allclose(data.posterior["variance"], scale**2, rtol=1e-5)
    assert list(data.observed_data.data_vars) == ["y"]


@pytest.mark.skipif(not IS_OLD, reason="ArviZ 1.x has no converter for Pyro")
def test_the_log_likelihood_is_that_of_arviz(run):
    theirs = arviz.from_pyro(run).log_likelihood["y"]
    assert_allclose(to_arviz(run, log_likelihood=True).log_likelihood["y"], theirs, rtol=1e-5)


def test_the_verdict_and_the_likelihood_survive_netcdf(run, tmp_path):
    data = to_arviz(run, log_likelihood=True)
    data.to_netcdf(str(tmp_path / "run.nc"))
    again = arviz.from_netcdf(str(tmp_path / "run.nc"))
    assert diagnose(again).checks == diagnose(run).checks
    assert "E-BFMI" in [check.title for check in diagnose(again).checks]
    assert_allclose(again.log_likelihood["y"], data.log_likelihood["y"])


def test_every_plot_works_without_a_field_or_says_what_it_needs(run):
    plt.switch_backend("agg")
    lp = to_arviz(run).sample_stats["lp"]
    assert_allclose(plots.plot_burn_in(run).lines[0].get_ydata()[-25:], -lp[0])
    names = {label.get_text() for label in plots.plot_r_hat(run).get_yticklabels()}
    assert names == {"scale", "loc[0]", "loc[1]", "loc[2]", "loc[3]"}
    assert plots.plot_modes(run).lines
    plt.close("all")
    for plot in (plots.plot_marginals, plots.plot_entropy):
        with pytest.raises(ValueError, match="needs a site of integer labels"):
            plot(run)


def test_a_reparameterised_latent_is_in_the_posterior():
    model = poutine.reparam(ordinary, {"loc": LocScaleReparam(0.0)})
    data = to_arviz(short(NUTS(model, max_tree_depth=2), Y), log_likelihood=True)
    expected = data.posterior["loc_decentered"] * data.posterior["scale"]
    assert_allclose(data.posterior["loc"], expected, atol=1e-5)
    assert list(data.observed_data.data_vars) == list(data.log_likelihood.data_vars) == ["y"]


@pytest.mark.parametrize(
    "make", [autoguide.AutoNormal, autoguide.AutoMultivariateNormal, autoguide.AutoNormalMessenger]
)
def test_a_guide_is_drawn_from(make):
    guide = make(ordinary)
    svi = SVI(ordinary, guide, pyro.optim.Adam({}), Trace_ELBO())
    svi.step(Y)
    for source in (guide, svi):
        data = to_arviz(source, args=[Y], num_samples=30, log_likelihood=True)
        assert set(data.posterior.data_vars) == {"scale", "loc", "variance"}
        assert data.log_likelihood["y"].shape == (1, 30, 4)
        assert "check_calibration" in repr(diagnose(data))


def test_a_scored_site_has_no_likelihood():
    def model():
        loc = pyro.sample("loc", dist.Normal(0.0, 1.0))
        pyro.sample("y", Implicit(lambda noise: loc + noise, dist.Normal(0.0, 1.0)), obs=Y[0, 0])

    mcmc = short(NUTS(scored(model), max_tree_depth=1), num_samples=4)
    with pytest.raises(ValueError, match=r"\['y'\] are scored.*energy_score"):
        to_arviz(mcmc, log_likelihood=True)


def test_nothing_is_made_up_for_a_latent_without_draws():
    def model():
        loc = pyro.sample("loc", dist.Normal(0.0, 1.0))
        z = pyro.sample("z", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(loc + z, 1.0), obs=Y[0, 0])

    with pytest.raises(ValueError, match=r"no draws of \['z'\]"):
        to_arviz(short(NUTS(model, max_tree_depth=1), num_samples=4), log_likelihood=True)


GRAPH = ising(3, 0.4)
STATES = torch.cartesian_prod(*[torch.arange(2)] * 9).view(-1, 3, 3)
COLOURS = torch.linspace(-1, 2, 18).view(3, 3, 2).flip(1)
LIKELIHOODS = {
    "normal": lambda z: dist.Normal(1.0 * z[..., None], 0.7),
    "hard": lambda z: dist.Uniform(z[..., None] - 1.2, z[..., None] + 1.2, validate_args=False),
}


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_loo_below_a_hidden_field_is_that_of_enumeration(name):
    def model():
        z = pyro.sample("z", GRAPH)
        pyro.sample("x", LIKELIHOODS[name](z).expand([3, 3, 2]).to_event(3), obs=COLOURS)

    mcmc = short(Gibbs(model), runner=VectorizedMCMC, num_samples=200)
    terms = to_arviz(mcmc, log_likelihood=True).log_likelihood["x"].to_numpy()
    by_pixel = (
        LIKELIHOODS[name](STATES).log_prob(COLOURS).sum(-1).flatten(1).double().clamp(min=-99)
    )
    joint = by_pixel.sum(1) - GRAPH.energy(STATES)
    exact = joint.logsumexp(0) - (joint[:, None] - by_pixel).logsumexp(0)
    assert terms.shape == (2, 200, 3, 3)
    assert_allclose(-np.log(np.exp(-terms).mean((0, 1))).ravel(), exact, atol=0.1)


def test_an_observed_field_gives_each_label_given_the_others():
    labels = STATES[100]

    def model():
        coupling = pyro.sample("coupling", dist.Uniform(0.0, 1.0))
        pyro.sample("z", FactorGraph.potts(coupling, logits=torch.zeros(3, 3, 2)), obs=labels)

    data = to_arviz(short(Gibbs(model), runner=VectorizedMCMC, num_samples=3), log_likelihood=True)
    graph = FactorGraph.potts(float(data.posterior["coupling"][0, 0]), logits=torch.zeros(3, 3, 2))
    flipped = labels.clone()
    flipped[1, 2] ^= 1
    expected = (-graph.energy(torch.stack([labels, flipped]))).log_softmax(0)[0]
    assert float(data.log_likelihood["z"][0, 0, 1, 2]) == pytest.approx(float(expected), abs=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")  # on Pareto shapes
def test_loo_prefers_a_field_for_a_patchy_image():
    image = 2.0 * (torch.arange(10) < 5).expand(10, 10) + torch.randn(10, 10)

    def model(coupling):
        z = pyro.sample("z", ising(10, coupling))
        pyro.sample("x", dist.Normal(2.0 * z, 1.0).to_event(2), obs=image)

    runs = {
        name: short(Gibbs(model), coupling, num_samples=50)
        for name, coupling in (("no", 0.0), ("field", 0.5))
    }
    fits = {name: to_arviz(mcmc, log_likelihood=True) for name, mcmc in runs.items()}
    assert arviz.compare(fits).index[0] == "field"


def test_a_fields_energy_is_not_taken_for_a_hamiltonian():
    kernel = Gibbs(field_model, start_temperature=1, cluster_moves=False)
    options = {"num_samples": 200, "warmup_steps": 0, "num_chains": 2}
    mcmc = run_mcmc(kernel, ising(64, 0.6), runner=VectorizedMCMC, **options)
    with pytest.warns(UserWarning, match="az.bfmi .* not a Hamiltonian"):
        data = to_arviz(mcmc)
    assert "not a Hamiltonian" in data.sample_stats["energy"].attrs["long_name"]
    assert "BFMI" not in repr(diagnose(data))

"""Where a score cannot work, it is refused at once, by name."""

from contextlib import nullcontext

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions.transforms import ExpTransform
from pyro.infer import MCMC, NUTS, SVI, RandomWalkKernel, Trace_ELBO
from pyro.infer.autoguide import AutoLaplaceApproximation, AutoNormal
from pyro.optim import Adam, ClippedAdam

from pyro_disco import DiscoNet, EnergyScoreELBO, Implicit, energy_score, scored
from pyro_disco.dissimilarities import Manhattan
from tests import simulators
from tests.simulators import STANDARD


def train(model, *args, num_steps=3, **options):
    guide = AutoNormal(model)
    svi = SVI(model, guide, Adam({"lr": 0.1}), EnergyScoreELBO(**options))
    for _ in range(num_steps):
        svi.step(*args)
    return guide


def of_one_latent(simulate):
    def model(y):
        theta = pyro.sample("theta", STANDARD)
        with pyro.plate("data", len(y)):
            pyro.sample("y", Implicit(lambda z: simulate(theta, z), STANDARD), obs=y)

    return model


@pytest.mark.parametrize(
    "simulate",
    [
        lambda theta, z: torch.poisson(theta.exp() + 0 * z),
        lambda theta, z: (3 * theta + z).round(),
        lambda theta, z: (theta + z > 0).float(),
        lambda theta, z: z + 0.01 * theta + 3 * (z < theta),
        lambda theta, z: theta.detach() + z,
    ],
)
def test_a_latent_that_no_gradient_reaches_is_named(simulate):
    with pytest.raises(ValueError, match=r"No gradient reaches \['theta'\].*AmortizedPosterior"):
        train(of_one_latent(simulate), torch.ones(200))


def test_nuts_refuses_a_missing_gradient_and_a_random_walk_does_not():
    model = scored(of_one_latent(lambda theta, z: theta.detach() + z))
    MCMC(RandomWalkKernel(model), 20, disable_progbar=True).run(torch.randn(20))
    with pytest.raises(ValueError, match="No gradient reaches"):
        MCMC(NUTS(model, max_tree_depth=3), 5, disable_progbar=True).run(torch.randn(20))


@pytest.mark.parametrize(
    "simulate",
    [
        lambda theta, z: theta + z.sinh(),
        lambda theta, z: (theta + z).relu() + 0.1 * z,
        lambda theta, z: theta.exp() * z,
        lambda theta, z: simulators.g_and_k_quantile(z, 3, 1, theta, 0.5),
    ],
)
def test_smooth_simulators_pass(simulate):
    train(of_one_latent(simulate), torch.randn(200))


def test_a_hidden_autoregression_is_named():
    with pytest.raises(ValueError, match=r"depend on each other.*\['rho'\].*AmortizedPosterior"):
        train(simulators.hidden_autoregression, torch.randn(100))


def test_a_long_series_as_one_event_is_named():
    with pytest.raises(ValueError, match=r"single event.*'first'.*AmortizedPosterior"):
        train(simulators.moving_average, torch.randn(100))


def test_mcmc_refuses_latents_that_need_different_weights():
    def model(y):
        with pyro.plate("groups", 2):
            loc = pyro.sample("loc", STANDARD)
            with pyro.plate("data", 20):
                source = Implicit(lambda z: loc + torch.tensor([0.3, 3.0]) * z, STANDARD)
                pyro.sample("y", source, obs=y)

    with pytest.raises(ValueError, match=r"weights from .* Use SVI"):
        NUTS(scored(model, dissimilarity=Manhattan())).setup(0, torch.randn(20, 2))


@pytest.mark.parametrize("is_censored", [False, True])
def test_mcmc_takes_counts_and_refuses_other_ties(is_censored):
    simulate = (
        (lambda theta, z: (theta / 9 + z).relu())
        if is_censored
        else lambda theta, z: (theta + z).round()
    )
    kernel = RandomWalkKernel(scored(of_one_latent(simulate)))
    with pytest.raises(ValueError, match=r"often tie.*Use SVI") if is_censored else nullcontext():
        kernel.setup(0, torch.ones(20))


def test_noise_that_cannot_make_the_data_is_reported():
    with pytest.raises(ValueError, match="not spread like the simulator's draws"):
        train(of_one_latent(lambda theta, z: theta + z), 4 * torch.randn(60), num_steps=700)


def test_an_explicit_weight_multiplies_the_energy_score():
    model = scored(of_one_latent(lambda theta, z: theta + z), 20_000, weight=3, fixed_noise=True)
    y = torch.tensor([0.5, 2.0])
    trace = pyro.poutine.trace(pyro.condition(model, {"theta": torch.zeros(())})).get_trace(y)
    expected = -3 * energy_score(torch.randn(20_000, 2), y, event_dim=0)
    assert torch.allclose(trace.nodes["y"]["fn"].log_prob(y), expected, rtol=0.03)


def location_and_scale(y):
    loc = pyro.sample("loc", dist.Normal(0.0, 5.0))
    log_scale = pyro.sample("log_scale", dist.Normal(0.0, 5.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", Implicit(lambda z: loc + log_scale.exp() * z, STANDARD), obs=y)


def test_a_laplace_approximation_has_about_the_exact_sds():
    y = 1 + 2 * torch.randn(300)
    model = scored(location_and_scale)
    guide = AutoLaplaceApproximation(model)
    svi = SVI(model, guide, ClippedAdam({"lr": 0.2, "lrd": 0.985}), Trace_ELBO())
    for _ in range(200):
        svi.step(y)
    sds = guide.laplace_approximation(y).get_posterior().stddev
    ratios = sds / torch.tensor([2 / 300**0.5, 1 / 600**0.5])
    assert ((ratios > 0.85) & (ratios < 1.5)).all()


def test_an_overflow_under_nuts_is_a_zero_density():
    kernel = NUTS(scored(location_and_scale), adapt_step_size=False)
    kernel.setup(0, torch.randn(5))
    far = {"loc": torch.zeros(()), "log_scale": torch.tensor(200.0)}
    assert kernel.potential_fn(far) == torch.inf


def test_a_transformed_net_is_scored():
    net = DiscoNet(1, ())
    x = torch.randn(100, 1)

    def model(y):
        pyro.module("net", net)
        with pyro.plate("data", 100):
            return pyro.sample("y", dist.TransformedDistribution(net(x), ExpTransform()), obs=y)

    svi = SVI(model, lambda y: None, Adam({"lr": 0.01}), EnergyScoreELBO())
    for _ in range(60):
        svi.step(5 + 0.1 * torch.randn(100))
    assert float(model(None).detach().median()) == pytest.approx(5, abs=0.7)


@pytest.mark.parametrize("elbo", [EnergyScoreELBO, Trace_ELBO])
def test_a_net_as_a_guide_is_pointed_to_the_amortized_posterior(elbo):
    net = DiscoNet(1, ())
    model = of_one_latent(lambda theta, z: theta + z)
    model = model if elbo is EnergyScoreELBO else scored(model)
    with pytest.raises(ValueError, match="use AmortizedPosterior"):
        elbo().loss(model, lambda y: pyro.sample("theta", net(y[:1])), torch.ones(3))


def test_a_net_that_missed_the_loaded_weights_says_so():
    def predict(net, **options):
        def model():
            pyro.module("net", net, **options)
            pyro.sample("y", net(torch.ones(1)))

        return pyro.infer.Predictive(model, num_samples=2)()

    predict(DiscoNet(1, ()))
    with pytest.raises(ValueError, match="update_module_params=True"):
        predict(DiscoNet(1, ()))
    predict(DiscoNet(1, ()), update_module_params=True)

"""Posteriors from scored likelihoods against the exact ones of Gaussian models."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI
from pyro.infer.autoguide import AutoNormal
from pyro.optim import ClippedAdam

from pyro_disco import DiscoNet, EnergyScoreELBO, Implicit, scored
from pyro_disco.dissimilarities import Euclidean, GaussianKernel, Manhattan

GROUP_SIZE = 5


def fit_groups(num_groups, noise_root, scale=1.0, num_steps=200, **options):
    """Group means from N(0, scale²), each seen five times; and the guide's means and sds."""
    size = len(noise_root)
    means = torch.randn(num_groups, size)
    y = scale * (means + torch.randn(GROUP_SIZE, num_groups, size) @ noise_root)
    standard = dist.Normal(0.0, 1.0).expand([size]).to_event(1)

    def model():
        with pyro.plate("groups", num_groups):
            mean = pyro.sample("mean", standard)
            with pyro.plate("repeats", GROUP_SIZE):
                pyro.sample(
                    "y",
                    Implicit(lambda noise: scale * (mean + noise @ noise_root), standard, size),
                    obs=y,
                )

    guide = AutoNormal(model, init_scale=0.3)
    optimizer = ClippedAdam({"lr": 0.1, "lrd": 0.03 ** (1 / num_steps), "clip_norm": 1e9})
    svi = SVI(model, guide, optimizer, EnergyScoreELBO(**options))
    for _ in range(num_steps):
        svi.step()
    return means, guide.locs.mean.detach(), guide.scales.mean.detach()


def check_calibration(means, locs, sds, exact_sd):
    assert sds.mean() == pytest.approx(exact_sd, rel=0.1)
    assert 0.86 <= ((means - locs).abs() < 1.645 * sds).float().mean() <= 0.94


@pytest.mark.parametrize("scale", [0.01, pytest.param(100, marks=pytest.mark.long)])
def test_the_posterior_is_calibrated_at_any_scale(scale):
    check_calibration(*fit_groups(600, torch.eye(1), scale), (1 + GROUP_SIZE) ** -0.5)


@pytest.mark.long
def test_ten_independent_outputs_are_calibrated_without_a_warning():
    check_calibration(*fit_groups(60, torch.eye(10)), (1 + GROUP_SIZE) ** -0.5)


@pytest.mark.parametrize(
    "options",
    [{}, {"dissimilarity": GaussianKernel(2.0)}, {"dissimilarity": Euclidean(beta=0.5)}],
    ids=["one weight", "kernel", "root"],
)
def test_the_sandwich_calibrates_correlated_outputs(options):
    """One shift of four outputs. Their correlation makes it half as well known."""
    covariance = 0.3 * torch.eye(4) + 0.7
    root, means = torch.linalg.cholesky(covariance).T, torch.randn(150)
    y = means[:, None] + torch.randn(12, 150, 4) @ root

    def model():
        with pyro.plate("groups", 150):
            mean = pyro.sample("mean", dist.Normal(0.0, 1.0))[..., None]
            with pyro.plate("repeats", 12):
                noise = dist.Normal(torch.zeros(4), 1.0).to_event(1)
                pyro.sample("y", Implicit(lambda z: mean + z @ root, noise, 4), obs=y)

    guide = AutoNormal(model, init_scale=0.3)
    optimizer = ClippedAdam({"lr": 0.1, "lrd": 0.98, "clip_norm": 1e9})
    svi = SVI(model, guide, optimizer, EnergyScoreELBO(num_samples=6, **options))
    for _ in range(150):
        svi.step()
    sds = guide.scales.mean.detach()
    assert 0.92 < sds.mean() * (1 + 12 * covariance.inverse().sum()) ** 0.5 < 1.3
    assert ((means - guide.locs.mean) / sds).std().item() == pytest.approx(1, abs=0.2)


def test_the_sandwich_gives_a_location_and_a_scale_each_their_own_weight():
    """Against the known asymptotic variances of the CRPS's estimates."""
    y = torch.randn(400)

    def model():
        loc, log_scale = pyro.sample("theta", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        with pyro.plate("data", 400):
            pyro.sample(
                "y", Implicit(lambda z: loc + log_scale.exp() * z, dist.Normal(0.0, 1.0)), obs=y
            )

    guide = AutoNormal(model)
    elbo = EnergyScoreELBO(num_samples=8, dissimilarity=Manhattan())
    svi = SVI(model, guide, ClippedAdam({"lr": 0.05, "lrd": 0.995, "clip_norm": 1e9}), elbo)
    for _ in range(600):
        svi.step()
    expected = torch.tensor([1.047, 0.619]).div(400).sqrt()
    torch.testing.assert_close(guide.scales.theta.detach(), expected, rtol=0.17, atol=0)


def test_a_latent_that_a_network_can_absorb_keeps_its_prior():
    net, x = DiscoNet(1, 2, hidden_dims=[8]), torch.randn(200, 1)
    y = 1 + torch.randn(200, 2)

    def model():
        pyro.module("net", net)
        offset = pyro.sample("offset", dist.Normal(0.0, 1.0))
        with pyro.plate("data", 200):
            source = net(x)
            pyro.sample(
                "y", Implicit(lambda z: source.generator(z) + offset, source.noise, 2), obs=y
            )

    guide = AutoNormal(model)
    svi = SVI(model, guide, ClippedAdam({"lr": 0.05}), EnergyScoreELBO(num_samples=8))
    for _ in range(200):
        svi.step()
    assert guide.scales.offset > 0.4  # with the network held still, it would be 0.05


def test_mcmc_gets_the_one_weight_that_a_kernel_needs():
    y = torch.randn(100)
    density = scored(mean_model, 400, GaussianKernel(2.0), fixed_noise=True)
    grid = y.mean() + torch.linspace(-0.5, 0.5, 22)
    traces = [
        pyro.poutine.trace(pyro.condition(density, {"mean": at})).get_trace(y, 1.0) for at in grid
    ]
    weights = torch.stack([trace.log_prob_sum() for trace in traces[1:]]).softmax(0)
    sd = (weights @ (grid[1:] - weights @ grid[1:]) ** 2).sqrt()
    assert 0.09 < sd < 0.125


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.long),
        {"num_samples": 8, "dissimilarity": Euclidean(weights=[1, 4])},
    ],
)
def test_outputs_of_unequal_scales_are_calibrated(options):
    sds = torch.tensor([1, 0.5])
    means, locs, found = fit_groups(500, sds.diag(), **options)
    for output, sd in enumerate(sds.tolist()):
        check_calibration(
            means[:, output], locs[:, output], found[:, output], (1 + GROUP_SIZE / sd**2) ** -0.5
        )


def mean_model(y, scale):
    mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
    with pyro.plate("data", len(y)):
        pyro.sample(
            "y",
            Implicit(lambda noise: scale * (mean + noise), dist.Normal(0.0, 1.0)),
            obs=scale * y,
        )


@pytest.mark.long
def test_nuts_finds_the_posterior_with_the_defaults():
    y = 3 + torch.randn(100)
    y = y.mean() + (y - y.mean()) / y.std()
    mcmc = MCMC(NUTS(scored(mean_model), max_tree_depth=3), 300, 50, disable_progbar=True)
    mcmc.run(y, 100.0)
    draws = mcmc.get_samples()["mean"]
    assert abs(draws.mean() - y.mean()) < 0.06
    assert draws.std() == pytest.approx(
        0.1, rel=0.25
    )  # four standard errors at 130 effective draws


@pytest.mark.parametrize("options", [{"num_samples": 8}, {"fixed_noise": False}])
def test_settings_that_would_mislead_nuts_are_refused(options):
    with pytest.raises(ValueError, match="MCMC needs fixed noise and num_samples of at least 64"):
        NUTS(scored(mean_model, **options), adapt_step_size=False).setup(0, torch.zeros(3), 1.0)


def test_a_minibatch_that_misses_groups_is_refused_under_a_plain_score():
    groups, y = torch.arange(100) % 20, 10 * torch.randn(100)

    def model():
        means = pyro.sample("means", dist.Normal(0.0, 100.0).expand([20]).to_event(1))
        with pyro.plate("data", 100, subsample_size=10) as rows:
            likelihood = dist.Normal(means[groups[rows]], 10.0)
            pyro.sample("y", likelihood, obs=y[rows], infer={"score": True})

    svi = SVI(model, AutoNormal(model), ClippedAdam({}), EnergyScoreELBO(dissimilarity=Manhattan()))
    with pytest.raises(ValueError, match="no datum for some entries of 'means'"):
        svi.step()

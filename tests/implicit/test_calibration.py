"""Posteriors from scored likelihoods against the exact ones of Gaussian models."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI
from pyro.infer.autoguide import AutoNormal
from pyro.optim import ClippedAdam

from pyro_disco import EnergyScoreELBO, Implicit, scored
from pyro_disco.dissimilarities import Euclidean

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
    "root", [torch.linalg.cholesky(0.7 * torch.eye(10) + 0.3).T, torch.tensor([1, 0.1]).diag()]
)
@pytest.mark.filterwarnings("ignore:Site 'y' has one weight")
def test_anisotropic_outputs_under_one_weight_get_a_warning(root):
    with pytest.warns(UserWarning, match="'y' are anisotropic.*Whiten") as warnings:
        fit_groups(100, root, num_steps=20, num_samples=8)
    assert sum("anisotropic" in str(warning.message) for warning in warnings) == 1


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
def test_settings_that_would_mislead_nuts_get_a_warning(options):
    with pytest.warns(UserWarning, match="MCMC needs fixed noise and num_samples of at least 64"):
        NUTS(scored(mean_model, **options), adapt_step_size=False).setup(0, torch.zeros(3), 1.0)

import arviz
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_array_equal
from pyro.infer import MCMC, NUTS, Predictive

from pyro_disco import DiscoRegressor, Gibbs, VectorizedMCMC, diagnose, to_arviz
from pyro_disco.regression.model import gaussian_process
from tests.graphs import ising, run_mcmc

IS_OLD = arviz.__version__.startswith("0.")
IMAGES = torch.linspace(-1, 2, 18).view(2, 3, 3)


def model(images=None):
    scale = pyro.sample("scale", dist.LogNormal(0.0, 0.3))
    with pyro.plate("images", 2):
        z = pyro.sample("z", ising(3, 0.2))
        pyro.sample("x", dist.Normal(1.0 * z, scale).to_event(2), obs=images)


@pytest.fixture(scope="module", params=[MCMC, VectorizedMCMC])
def data(request):
    pyro.set_rng_seed(0)
    options = {"save_warmup": True} if request.param is VectorizedMCMC else {}
    mcmc = run_mcmc(
        Gibbs(model),
        IMAGES,
        runner=request.param,
        num_samples=20,
        warmup_steps=6,
        num_chains=2,
        **options,
    )
    result = to_arviz(
        mcmc,
        posterior_predictive=Predictive(model, mcmc.get_samples())(),
        prior_predictive=Predictive(model, num_samples=5)(),
        coords={"images": ["left", "right"]},
    )
    assert hasattr(result, "warmup_posterior") == bool(options)
    return result


def test_replicas_that_are_the_data_are_refused():
    replicas = Predictive(model, num_samples=3)(IMAGES)
    observed = {
        name: draws[0].squeeze() for name, draws in replicas.items() if (draws == IMAGES).all()
    }
    with pytest.raises(ValueError, match=r"equals the observed data.*obs=None"):
        to_arviz(None, posterior_predictive=replicas, observed_data=observed)


def test_a_run_brings_its_groups_and_dimensions(data):
    assert type(data).__name__ == ("InferenceData" if IS_OLD else "DataTree")
    assert data.posterior["z"].dims == ("chain", "draw", "images", "z_row", "z_column")
    assert data.posterior["z"].dtype == np.int64
    assert set(data.sample_stats.data_vars) == {
        "energy",
        "temperature",
        "diverging",
        "step_size",
        "n_steps",
        "tree_depth",
        "reached_max_treedepth",
        "acceptance_rate",
    }
    assert data.warmup_sample_stats["energy"].shape == (2, 6)
    assert data.posterior_predictive["x"].sel(images="left").shape == (2, 20, 3, 3)
    assert data.prior_predictive["x"].shape == (1, 5, 2, 3, 3)
    assert_array_equal(data.observed_data["x"], IMAGES)


def test_it_survives_netcdf(data, tmp_path):
    data.to_netcdf(str(tmp_path / "run.nc"))
    again = arviz.from_netcdf(str(tmp_path / "run.nc"))
    assert_array_equal(again.posterior["z"], data.posterior["z"])
    assert repr(diagnose(again)) == repr(diagnose(data))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # ArviZ's R-hat of a pixel that never changes
def test_arviz_summarises_and_plots_it(data):
    plt.switch_backend("agg")
    plt.close("all")
    assert len(arviz.summary(data)) == 19
    arviz.plot_trace(data, var_names=["scale"])
    (arviz.plot_ppc if IS_OLD else arviz.plot_ppc_dist)(
        data, **{"num_pp_samples" if IS_OLD else "num_samples": 3}
    )
    assert len(plt.get_fignums()) == 2
    plt.close("all")


def test_pyros_own_nuts_brings_its_divergences():
    kernel = NUTS(
        lambda: pyro.sample("x", dist.Normal(0.0, 1e-3)), step_size=10.0, adapt_step_size=False
    )
    assert to_arviz(run_mcmc(kernel, num_samples=5, warmup_steps=0)).sample_stats["diverging"].all()


def test_a_regressors_draws_are_predictive(monkeypatch):
    monkeypatch.setattr(gaussian_process, "_NUM_STEPS", 1)
    x = np.linspace(0, 1, 12)[:, None]
    draws = DiscoRegressor(0, num_steps=2).fit(x, x[:, 0]).sample(x, 30)
    data = to_arviz(draws, observed_data=x[:, 0], dims={"y": ["row"]})
    assert_array_equal(
        data.posterior_predictive["y"].transpose("chain", "draw", "row"), draws[None]
    )
    assert data.observed_data["y"].dims == ("row",)
    with pytest.raises(TypeError, match="without a posterior"):
        diagnose(data)

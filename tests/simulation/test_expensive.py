"""Stored and refined simulations; densities; many data sets, other sizes, gaps and images."""

import itertools
import pickle

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_disco import AmortizedPosterior, load, save
from pyro_disco.simulation.simulator.drawing import draw_given, joined
from pyro_disco.simulation.simulator.runs import Simulator

pytestmark = pytest.mark.filterwarnings("ignore:On held-out simulations")


def prior():
    return pyro.sample("mean", dist.Normal(0.0, 2.0))


def normal_rows(size=20):
    mean = prior()
    with pyro.plate("rows", size):
        pyro.sample("y", dist.Normal(mean, 1.0))


def exact(y):
    precision = 0.25 + (~y.isnan()).sum(-1)
    return dist.Normal(y.nansum(-1) / precision, precision**-0.5)


def assert_near(draws, expected):
    """In the root mean square over the data sets."""
    assert ((draws.mean(0) - expected.mean) / expected.stddev).square().mean().sqrt() < 0.35
    assert (draws.std(0) / expected.stddev).log().square().mean().sqrt() < 0.25


def stored(count=5000):
    means = 2 * np.random.default_rng(0).normal(size=count)
    means.sort()  # as from a sweep
    return {"mean": means, "y": means[:, None] + np.random.default_rng(1).normal(size=(count, 20))}


@pytest.fixture(scope="module")
def posterior():
    pyro.set_rng_seed(0)
    return AmortizedPosterior(prior).fit_simulations(stored())


def test_stored_simulations_give_the_posterior_of_many_data_sets_at_once(posterior):
    y = torch.linspace(-2, 2, 40)[:, None] + torch.randn(40, 20)
    assert_near(posterior.sample({"y": y}, 2000, extrapolate=True)["mean"], exact(y))
    assert_near(
        posterior.sample([{"y": row} for row in y], 2000, extrapolate=True)["mean"], exact(y)
    )
    with pytest.raises(ValueError, match=r"of the sets \[1\].*unlike"):
        posterior.sample({"y": y[:3] * torch.tensor([[1], [100], [1]])})


def test_the_density_integrates_to_one_and_is_near_the_exact_one(posterior):
    y = 1 + torch.randn(2, 20)
    grid = torch.linspace(-3, 5, 801)
    density = posterior.log_prob({"mean": grid[:, None]}, {"y": y}).exp()
    torch.testing.assert_close(density.sum(0) / 100, torch.ones(2), atol=1e-3, rtol=0)
    assert ((density - exact(y).log_prob(grid[:, None]).exp()).abs().sum(0) / 100 < 0.3).all()
    torch.testing.assert_close(posterior.log_prob({"mean": grid}, {"y": y[1]}).exp(), density[:, 1])


def test_the_density_of_bounded_and_discrete_latents_sums_to_one():
    def model():
        share = pyro.sample("share", dist.Uniform(1.0, 3.0))
        pyro.sample("y", dist.Normal(share + pyro.sample("on", dist.Bernoulli(0.5)), 1.0))

    fitted = AmortizedPosterior(model, ["y"], num_steps=30).fit(num_simulations=300)
    latents = {"share": torch.linspace(0.0005, 3.9995, 4000)[:, None], "on": torch.arange(3.0)}
    density = fitted.log_prob(latents, {"y": 2.0}).exp()
    assert density.sum() / 1000 == pytest.approx(1, abs=0.01)
    assert not density[:1000].any()
    assert not density[:, 2].any()


def test_stored_latents_from_another_prior_are_refused():
    with pytest.raises(ValueError, match="no draws from that site's prior"):
        AmortizedPosterior(prior).fit_simulations(stored() | {"mean": np.linspace(-4, 4, 5000)})
    with pytest.raises(ValueError, match="a row for each run"):
        AmortizedPosterior(prior).fit_simulations(stored() | {"mean": np.zeros(5)})


def test_stored_simulations_never_run_the_simulator():
    def model():
        prior()
        raise AssertionError

    AmortizedPosterior(model, ["y"], num_steps=1).fit_simulations(stored(300))


def test_an_interrupted_fit_keeps_its_simulations_and_goes_on():
    runs = []

    def model(sizes):
        runs.append(float(prior()))
        if len(runs) == 180:
            raise KeyboardInterrupt
        pyro.deterministic("y", runs[-1] + torch.randn(3))

    fitted = AmortizedPosterior(model, ["y"], num_steps=1)
    with pytest.raises(KeyboardInterrupt):
        fitted.fit([torch.ones(2)], num_simulations=250)
    kept = fitted.simulations_["mean"]
    assert kept.tolist() == runs[179 - len(kept) : 179]
    assert torch.equal(
        fitted.fit([torch.ones(2)], num_simulations=250).simulations_["mean"][: len(kept)], kept
    )
    assert len(fitted.simulations_["y"]) == 250
    assert len(runs) < 280


@pytest.mark.long
def test_workers_do_not_repeat_the_users_generators():
    rng, generator = np.random.default_rng(0), torch.Generator().manual_seed(0)

    def model():
        noise = [rng.normal(), float(torch.randn((), generator=generator)), np.random.rand()]  # noqa: NPY002
        pyro.deterministic(
            "y", torch.tensor([*noise, float(pyro.sample("u", dist.Normal(0.0, 1.0)))])
        )

    rows = joined(list(draw_given(Simulator(model, (), {}, ["y"]), ["y"], [{}] * 100, 2)))["y"]
    assert [len(column.unique()) for column in rows.T] == [100] * 4


@pytest.mark.long
def test_workers_refuse_seeds_that_they_would_share():
    rng = np.random.default_rng(0)

    def model():
        pyro.deterministic("y", torch.tensor(rng.spawn(1)[0].normal()))

    with pytest.raises(ValueError, match="their noise would repeat"):
        list(draw_given(Simulator(model, (), {}, ["y"]), ["y"], [{}] * 4, 2))


def test_refining_after_a_stopped_fit_is_refused():
    def model(most):
        pyro.deterministic("y", prior() + torch.randn(3))
        if next(runs) > most:
            raise KeyboardInterrupt

    runs = itertools.count()
    fitted = AmortizedPosterior(model, ["y"], num_steps=1).fit(10**6, num_simulations=250)
    with pytest.raises(KeyboardInterrupt):
        fitted.fit(next(runs) + 100, num_simulations=250)
    with pytest.raises(ValueError, match="a fit that was finished"):
        fitted.refine({"y": torch.zeros(3)})


@pytest.mark.long
@pytest.mark.full_training
def test_refining_sharpens_one_posterior_and_is_saved(tmp_path):
    def model():
        pyro.sample("y", dist.Normal(prior().sinh(), 0.02))

    fitted = AmortizedPosterior(model, ["y"]).fit(num_simulations=300)
    other = fitted.log_prob({"mean": 1.0}, {"y": 1.0})
    draws = fitted.refine({"y": 0.0}, 1200, num_rounds=2).sample({"y": np.float64(0)}, 2000)["mean"]
    ends = draws.quantile(torch.tensor([0.05, 0.95]))
    torch.testing.assert_close(ends, torch.tensor([-0.033, 0.033]), atol=0.01, rtol=0)
    assert len(fitted.simulations_["y"]) == 300
    assert len(fitted.refined_simulations_[0]["y"]) == 1500
    save(fitted, tmp_path / "posterior.safetensors")
    fitted.model = prior  # a local function cannot be pickled
    fitted._refinements[0].posterior.model = prior
    for twin in (load(tmp_path / "posterior.safetensors"), pickle.loads(pickle.dumps(fitted))):
        assert twin.log_prob({"mean": 1.0}, {"y": 1.0}) == other
        assert twin.log_prob({"mean": 0.0}, {"y": 0.0}) == fitted.log_prob(
            {"mean": 0.0}, {"y": 0.0}
        )
        with pytest.raises(ValueError, match="call fit_simulations"):
            twin.refine({"y": 0.0})


def test_refining_needs_a_simulator(posterior):
    with pytest.raises(ValueError, match=r"observed names \['y'\]"):
        posterior.refine({"y": torch.randn(20)})


def test_one_posterior_takes_fewer_rows_and_gaps(tmp_path):
    fitted = AmortizedPosterior(normal_rows, ["y"], min_rows=3).fit(num_simulations=7000)
    save(fitted, tmp_path / "posterior.safetensors")
    fitted = load(tmp_path / "posterior.safetensors")
    y = torch.randn(40, 1) + torch.randn(40, 20)
    for data in (y, y[:, :3], y[:, :8], y.where(torch.arange(20) % 3 == 0, torch.nan)):
        assert_near(fitted.sample({"y": data}, 2000, extrapolate=True)["mean"], exact(data))
    with pytest.raises(ValueError, match="has 2 rows, and min_rows is 3"):
        fitted.sample({"y": y[0, :2]})


@pytest.mark.long
def test_one_site_may_have_far_fewer_rows_than_another():
    def draw(count):
        means = 2 * torch.randn(count, 2)
        x, y = (means[..., None] + torch.randn(count, 2, 40)).unbind(1)
        return {"means": means, "x": x, "y": y}

    def two_means():
        pyro.sample("means", dist.Normal(torch.zeros(2), 2.0).to_event(1))

    fitted = AmortizedPosterior(two_means, min_rows=5).fit_simulations(draw(10_000))
    new = draw(500)
    for size in (2, 5):
        data = {"x": new["x"], "y": new["y"][:, :size]}
        draws = fitted.sample(data, 200, extrapolate=True)["means"][..., 1]
        assert (
            abs((draws < new["means"][:, 1]).float().mean(0) - 0.5) < 0.45
        ).float().mean() > 0.85
        assert draws.std(0).mean() < 1.35 * exact(data["y"]).stddev[0]


def test_a_run_with_nan_has_failed_whatever_min_rows_is():
    rows = stored(400)
    rows["y"][:30, 6:] = np.nan
    with pytest.warns(UserWarning, match="30 of 400 simulations"):
        AmortizedPosterior(prior, min_rows=5, num_steps=1).fit_simulations(rows)


@pytest.mark.parametrize("shape", [(10,), (10, 15), "ragged"])
def test_short_data_can_have_fewer_rows(shape):
    means = 2 * torch.randn(1000)
    sizes = torch.poisson(torch.full((1000,), 3.0)).long()[:, None] if shape == "ragged" else None
    y = [
        mean + torch.randn(*(shape if sizes is None else sizes[n])) for n, mean in enumerate(means)
    ]
    fitted = AmortizedPosterior(prior, min_rows=3 if sizes is None else None, num_steps=1)
    fitted.fit_simulations({"mean": means, "y": y})
    assert fitted.encoders_ == {"y": "set"}
    fewer = max(y, key=len)[:4]
    assert fitted.sample({"y": fewer}, 5, extrapolate=True)["mean"].shape == (5,)


@pytest.mark.long
def test_a_size_that_the_model_draws_is_evidence_too():
    def model():
        rate = pyro.sample("rate", dist.Gamma(4.0, 0.25))
        pyro.deterministic("events", torch.rand(int(torch.poisson(rate)), 2))

    fitted = AmortizedPosterior(model, ["events"]).fit(num_simulations=7000)
    draws = fitted.sample([{"events": torch.rand(size, 2)} for size in (6, 25)], 2000)["rate"]
    assert_near(draws, dist.Gamma(4 + torch.tensor([6.0, 25.0]), 1.25))
    with pytest.raises(ValueError, match="For gaps, fit with min_rows"):
        fitted.sample({"events": torch.full((6, 2), torch.nan)})


def test_a_series_with_gaps_is_calibrated():
    def model():
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(slope[..., None] * times, 1.0).to_event(1))

    times = torch.linspace(-1, 2, 24)
    fitted = AmortizedPosterior(model, ["y"], min_rows=6).fit(num_simulations=3000)
    assert fitted.encoders_ == {"y": "series"}
    assert fitted.validation_.verdicts == {"slope": "calibrated"}
    assert fitted.validation_.narrowing["slope"] > 0.6


def test_an_image_gets_a_convolutional_encoder(tmp_path):
    def model():
        place = pyro.sample("place", dist.Uniform(4.0, 12.0).expand((2,)).to_event(1))
        down, across = (-((torch.arange(16.0) - place[..., None]) ** 2) / 8).exp().unbind(-2)
        pyro.sample("image", dist.Normal(down[..., None] * across[..., None, :], 0.2).to_event(2))

    fitted = AmortizedPosterior(model, ["image"]).fit(num_simulations=1500)
    assert fitted.encoders_ == {"image": "image"}
    assert fitted.validation_.narrowing["place"] > 0.85
    save(fitted, tmp_path / "posterior.safetensors")
    first = {name: rows[:3] for name, rows in fitted.simulations_.items()}
    arguments = {"place": first["place"]}, {"image": first["image"]}
    assert torch.equal(
        load(tmp_path / "posterior.safetensors").log_prob(*arguments), fitted.log_prob(*arguments)
    )

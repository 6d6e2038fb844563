"""Sites, networks and the regressor on long, huge, tiny, empty and very many numbers."""

import math

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pyro.distributions import Normal

from pyro_disco import DiscoNet, DiscoRegressor, Implicit, scored
from pyro_disco.dissimilarities import Euclidean
from pyro_disco.regression.model import gaussian_process, predictor
from tests.accelerator import pretend_accelerator

NOW = 1_700_000_000


def log_density(source, obs, **options):
    pyro.set_rng_seed(0)
    model = scored(lambda: pyro.sample("y", source, obs=obs), **options)
    return pyro.poutine.trace(model).get_trace().log_prob_sum()


def constant(value):
    return Implicit(lambda noise: 0 * noise + value, Normal(torch.zeros_like(value), 1.0))


def spread(scale, dtype):
    noise = Normal(torch.zeros(5, 2, dtype=dtype), 1.0).to_event(1)
    return Implicit(lambda values: scale * values, noise, 2)


@pytest.fixture(scope="module")
def regressor():
    x = np.random.default_rng(0).normal(size=(40, 2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gaussian_process, "_NUM_STEPS", 4)
        return DiscoRegressor(0, num_steps=10).fit(x, x + NOW)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("obs", [NOW + 30, NOW + 30.0, np.array(NOW + 30.0)])
def test_a_site_keeps_the_digits_of_its_data(obs, dtype):
    result = log_density(constant(torch.tensor(NOW, dtype=dtype)), obs, weight=1.0)
    assert result.dtype == dtype
    assert result.item() == pytest.approx(-30)


def test_a_site_keeps_float64_off_a_device_without_it():
    with pretend_accelerator() as device:
        source = constant(torch.tensor([float(NOW)]).to(device))
        result = log_density(source, np.array([NOW + 30.0]), weight=1.0)
        assert result.cpu().item() == pytest.approx(-30)


@pytest.mark.parametrize("count", [4, 12])
@pytest.mark.parametrize(
    ("scale", "dtype"), [(1e19, torch.float32), (1e-25, torch.float32), (1e-200, torch.float64)]
)
def test_the_automatic_weight_scales_like_a_density(scale, dtype, count):
    obs = torch.randn(5, 2, dtype=dtype)
    plain = log_density(spread(1, dtype), obs, num_samples=count)
    scaled = log_density(spread(scale, dtype), scale * obs, num_samples=count)
    assert_allclose(scaled, plain - obs.numel() * math.log(scale), rtol=1e-5)


def test_a_site_refuses_a_score_that_overflows():
    with pytest.raises(ValueError, match="score at site 'y' overflows"):
        log_density(spread(1e25, torch.float32), torch.zeros(5, 2), dissimilarity=Euclidean(2))


@pytest.mark.parametrize("count", [4, 12])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_net_and_its_site_take_an_empty_batch(count, shape):
    source = DiscoNet(2, shape)(np.zeros((0, 2)))
    assert source.sample((4,)).shape == (4, 0, *shape)
    result = log_density(source, np.zeros((0, *shape)), num_samples=count)
    result.backward()
    assert result == 0


def test_a_net_keeps_the_digits_of_its_inputs_or_refuses_them():
    x = [[NOW + 1.0], [NOW + 2.0]]
    net = DiscoNet(1, ())
    for rows in (x, x[:1], [*x, [0.0]]):
        with pytest.raises(ValueError, match=r"digits that torch.float32 drops.*net.double"):
            net(rows)
    net(torch.tensor(x))
    net.double()
    noise = torch.zeros(2, net.noise_dim, dtype=torch.float64)
    assert torch.equal(net(x).generator(noise), net(np.array(x)).generator(noise))


@pytest.mark.parametrize("form", [np.asarray, torch.from_numpy, pd.DataFrame])
def test_the_regressor_takes_no_rows(regressor, form):
    x = form(np.zeros((0, 2)))
    assert regressor.predict(x).shape == (0, 2)
    assert regressor.sample(x, 5).shape == (5, 0, 2)
    assert regressor.predict_quantiles(x, [0.1, 0.5, 0.9]).shape == (3, 0, 2)
    assert regressor.distribution(x).sample((5,)).shape == (5, 0, 2)


def test_many_draws_are_worked_out_in_blocks(regressor, monkeypatch):
    x = np.zeros((1, 2))
    at_once = regressor.sample(x, 1000)
    sizes = []
    draw = predictor.Predictor._draw

    def counted(*arguments):
        sizes.append(len(arguments[-1]))
        return draw(*arguments)

    monkeypatch.setattr(predictor.Predictor, "_draw", counted)
    monkeypatch.setattr(predictor, "VALUES_AT_ONCE", 128)
    assert_array_equal(regressor.sample(x, 1000).round(5), at_once.round(5))
    assert regressor.distribution(x).sample((1000,)).shape == (1000, 1, 2)
    assert max(sizes) == 64


def test_draws_that_cannot_fit_are_refused(regressor):
    with pytest.raises(MemoryError, match="lower num_samples"):
        regressor.sample(np.zeros((1, 2)), 10**13)


def test_draws_that_need_float64_stay_off_a_device_without_it(regressor):
    with pretend_accelerator() as device:
        draws = regressor.distribution(torch.zeros(3, 2).to(device)).sample()
    assert draws.dtype == torch.float64
    assert_allclose(draws, NOW, atol=20, rtol=0)


def test_the_regressor_refuses_integers_that_float64_blurs(monkeypatch):
    monkeypatch.setattr(gaussian_process, "_NUM_STEPS", 1)
    steps = np.arange(20)
    with pytest.raises(ValueError, match="Column 0 of X varies in digits"):
        DiscoRegressor(0, num_steps=2).fit(2**60 + steps[:, None], steps / 2)

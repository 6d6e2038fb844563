"""Draws keep to the values that a target can take."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.base import clone

from pyro_disco import DiscoRegressor, load, save
from tests.regression.fits import fit


def coverage(draws, y, rng):
    """Of 90% intervals, with ties broken at random."""
    ranks = (draws < y).sum(0) + rng.random(len(y)) * ((draws == y).sum(0) + 1)
    return np.mean(abs(ranks / (len(draws) + 1) - 0.5) < 0.45)


@pytest.mark.long
def test_a_positive_target_has_positive_draws_that_cover_at_every_scale(rng):
    x = rng.uniform(size=(3000, 2))
    y = rng.gamma(0.7, np.exp(3 * x[:, 0]))
    regressor = fit(x[:1000], y[:1000], 300)
    draws = regressor.sample(x[1000:], 99)
    assert repr(regressor.support_) == "real numbers from 0"
    assert draws.min() > 0
    for is_chosen in (x[1000:, 0] < 0.5, x[1000:, 0] > 0.5):
        assert 0.85 < coverage(draws[:, is_chosen], y[1000:][is_chosen], rng) < 0.95


@pytest.mark.long
def test_counts_are_whole_and_have_their_chances(rng):
    x = rng.uniform(size=(3000, 2))
    y = rng.poisson(0.3 + x[:, 0])
    regressor = fit(x[:1500], y[:1500], 300)
    draws = regressor.sample(x[1500:], 99)
    assert repr(regressor.support_) == "whole numbers from 0"
    assert_array_equal(draws, draws.round().clip(min=0))
    for count in (1, 2, 3):
        assert (draws >= count).mean() == pytest.approx((y[:1500] >= count).mean(), abs=0.03)
    assert 0.87 < coverage(draws, y[1500:], rng) < 0.93
    assert not (regressor.predict_quantiles(x[:50], np.linspace(0.05, 0.95, 19)) % 1).any()
    assert abs(regressor.predict(x[:200]) - 0.3 - x[:200, 0]).mean() < 0.1


@pytest.mark.long
def test_claims_keep_their_mean(rng):
    x = rng.uniform(size=(3000, 2))
    y = (rng.random(3000) < 0.05 + 0.1 * x[:, 0]) * rng.lognormal(6, 1.2, 3000)
    regressor = fit(x, y, 400)
    assert regressor.predict(x[:300]).mean() == pytest.approx(y.mean(), rel=0.15)
    assert regressor.predict(x[:30]).mean() == pytest.approx(
        regressor.sample(x[:30], 10_000).mean(), rel=0.06
    )


def test_each_output_has_its_own_support_which_the_user_can_overrule(rng, tmp_path):
    x = rng.normal(size=(200, 1))
    y = pd.DataFrame(
        {
            "share": rng.beta(0.5, 0.5, 200),
            "stars": rng.integers(1, 6, 200),
            "loss": -rng.exponential(size=200),
            "change": rng.normal(size=200),
        }
    )
    assert list(map(repr, fit(x, y, 5).support_)) == [
        "real numbers from 0 up to 1",
        "whole numbers from 1 up to 5",
        "real numbers up to 0",
        "real numbers",
    ]
    regressor = fit(x, y, 5, {"share": "real", "stars": range(11), "change": (-9, None)})
    share, stars, loss, change = regressor.sample(x, 50).T
    assert share.min() < 0
    assert set(range(7)) <= set(stars.flat) <= set(range(11))
    assert loss.max() < 0
    assert change.min() > -9

    save(regressor, tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_array_equal(loaded.sample(x, 5), regressor.sample(x, 5))
    assert clone(loaded).fit(x, y).support_ == regressor.support_


@pytest.mark.parametrize(
    ("support", "message"),
    [
        ("count", "holds 0.5, but its support is whole numbers from 0"),
        ((1, 9), "holds 0.5, but its support is real numbers from 1 up to 9"),
        ("postive", "support must be one of"),
        ((3, 1), "support must be one of"),
        (["real", "real"], "2 entries, and y has 1 outputs"),
        ({"price": "real"}, r"support names \['price'\]"),
    ],
)
def test_a_wrong_support_is_refused(support, message):
    with pytest.raises(ValueError, match=message):
        fit(np.eye(3), [0.5, 1, 2], 1, support)


def test_a_trend_that_runs_through_an_inferred_limit_is_refused(rng):
    x = rng.uniform(size=(200, 1))
    y = 5.2 - 5 * x[:, 0] + 0.03 * rng.normal(size=200)
    regressor = fit(x, y)
    assert regressor.predict([[1.08]]) > 0
    with pytest.raises(ValueError, match=r"beyond the inferred support .* support='real'"):
        regressor.predict([[1.8]])
    assert fit(x, y, support="real").predict([[1.8]]) < 0


def test_whole_draws_keep_a_gradient(rng):
    x = rng.uniform(size=(600, 1))
    inputs = torch.full((200, 1), 0.5, requires_grad=True)
    draws = fit(x, rng.poisson(20 + 50 * x[:, 0]), 200).distribution(inputs).rsample()
    draws.sum().backward()
    assert not (draws % 1).any()
    assert inputs.grad.mean() == pytest.approx(50, rel=0.3)


@pytest.mark.long
def test_far_quantiles_are_resolved_or_reported(rng):
    x = rng.uniform(size=(21_000, 1))
    regressor = fit(x, rng.normal(size=21_000), 200)
    levels = [0.99, 0.999, 0.9995, 0.9999]
    found = regressor.predict_quantiles(x[:2], levels)
    assert (np.diff(found, axis=0) > 0.05).all()
    assert_allclose(found.mean(1), stats.norm.ppf(levels), rtol=0.2)
    with pytest.warns(UserWarning, match="too few to tell such rare values"):
        regressor.predict_quantiles(x[:1], 1e-6)


@pytest.mark.parametrize(
    "make",
    [lambda rng: 5 * rng.poisson(2, 450), lambda rng: -rng.lognormal(0, 1.5, 450)],
    ids=["steps of five", "a long lower tail"],
)
def test_uneven_targets_keep_their_mean(rng, make):
    x, y = rng.uniform(size=(450, 1)), make(rng)
    assert fit(x, y, 60).sample(x, 200).mean() == pytest.approx(y.mean(), rel=0.05)


@pytest.mark.long
def test_mildly_skewed_prices_of_new_groups_get_the_true_lower_bounds():
    rng = np.random.default_rng(2)
    street = np.repeat(np.arange(40), 10)
    x = np.column_stack([rng.uniform(40, 160, 400), rng.uniform(0, 20, 40)[street]])
    level = 12 + 0.7 * np.log(x[:, 0] / 100) - 0.02 * x[:, 1]
    price = np.exp(level + rng.normal(0, 0.25, 40)[street] + rng.normal(0, 0.15, 400)).round(-2)
    regressor = DiscoRegressor(random_state=0, num_steps=300).fit(x, price, groups=street)
    true_bounds = np.exp(level - 1.645 * np.hypot(0.25, 0.15))
    ratios = regressor.predict_quantiles(x, [0.05])[0] / true_bounds
    assert ratios.min() > 0.6
    assert 0.8 < np.median(ratios) < 1.2


def test_a_price_is_never_nothing(rng):
    x = rng.uniform(size=(200, 1))
    assert fit(x, rng.integers(1, 10_000, 200), 30).sample(x, 100).min() == 1

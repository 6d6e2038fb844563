"""Inputs as people have them give the clean result, or a message that names the column."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import r2_score

from pyro_disco import DiscoRegressor, load, save
from pyro_disco.runtime.checks import PyroDiscoWarning
from tests.regression.fits import fit

START = np.datetime64("2020-01-06")  # a Monday


def test_listed_codes_give_the_clean_fit_and_score(rng, tmp_path):
    x = rng.normal(size=(60, 2))
    y = x.sum(1)
    x[:9, 1] = np.nan
    clean = fit(x[:55], y[:55], 3)
    coded_x, coded_y = np.nan_to_num(x, nan=-9999), np.r_[y[:55], [999] * 5]
    regressor = DiscoRegressor(0, num_steps=3, missing_values={1: [-9999], "y": [999]})
    save(regressor.fit(coded_x, coded_y), tmp_path / "model")
    for other in (regressor, load(tmp_path / "model")):
        assert other.get_params() == regressor.get_params()
        assert_array_equal(other.predict(coded_x), clean.predict(x))
        assert other.score(coded_x, coded_y) == pytest.approx(
            r2_score(y[:55], clean.predict(x[:55]))
        )


def test_doses_are_told_apart_at_every_magnitude(rng):
    doses = np.array([0, 0.1, 1, 1000, 10000])[:, None]
    x = rng.choice(doses, 200)
    regressor = fit(x, np.log10(x[:, 0] + 0.01) + rng.normal(0, 0.1, 200))
    assert_allclose(regressor.predict(doses), np.log10(doses[:, 0] + 0.01), atol=0.15)


@pytest.mark.parametrize("claims", [[5000] * 4, [-2000, -9000, 4000, 30_000]])
def test_a_few_large_claims_keep_their_chance_and_the_mean(rng, claims):
    x = rng.normal(size=(400, 1))
    y = np.r_[claims, rng.uniform(50, 150, 396)]
    regressor = fit(x, y, 60)
    assert_allclose(regressor.predict(x[:20]), y.mean(), rtol=0.1)
    draws = regressor.sample(x, 100)
    assert (abs(draws) > 1000).mean() == pytest.approx(0.01, abs=0.002)
    assert_allclose(np.quantile(draws, [0.1, 0.9]), [60, 140], atol=8)


@pytest.fixture(scope="module")
def daily():
    days = np.random.default_rng(0).integers(400, size=400)
    return fit(pd.DataFrame({"day": (START + days).astype(str)}), days / 40, 200)


@pytest.mark.parametrize(
    "dress",
    [
        lambda day: [str(day)],
        lambda day: [f" {day}T00:00:00".replace("-", "/")],
        lambda day: [day],
        lambda day: pd.Series([day.astype("M8[ns]")], dtype=object),
    ],
)
def test_dates_as_text_or_objects_are_dates(daily, dress):
    assert daily.predict(pd.DataFrame({"day": dress(START + 400)})) == pytest.approx(10, abs=0.2)


@pytest.mark.parametrize("number", [1_600_000_000 * 10**9, 20200301, 18_300])
def test_numbers_for_dates_are_refused(daily, number):
    with pytest.raises(
        ValueError, match="'day' of X held dates in training, but now holds numbers"
    ):
        daily.predict(pd.DataFrame({"day": [number]}))


@pytest.mark.long
def test_a_date_gives_its_weekday_and_season(rng):
    def truth(days):
        return 2.0 * (days % 7 >= 5) + np.sin(2 * np.pi * days / 365.25)

    days = rng.integers(1100, size=450)
    regressor = fit(pd.DataFrame({"day": START + days}), rng.normal(truth(days), 0.1), 300)
    later = np.arange(1100, 1250)
    assert abs(regressor.predict(pd.DataFrame({"day": START + later})) - truth(later)).mean() < 0.2


@pytest.mark.parametrize("dtype", ["datetime64[ns]", "timedelta64[ns]", object])
def test_nat_targets_are_refused(dtype):
    y = pd.Series([1, pd.NaT, 3], dtype=object).astype(dtype)
    with pytest.raises(ValueError, match=r"NaN .* in 1 rows, first at position 1"):
        fit(np.eye(3), y)


@pytest.fixture(scope="module")
def heights():
    """Each column moves the target by far more than its noise."""
    rng = np.random.default_rng(0)
    towns = rng.integers(20, size=400)
    table = pd.DataFrame({"height": rng.uniform(150, 190, 400), "town": [f"T{n}" for n in towns]})
    y = (table["height"] - 170) / 2 + towns - 10 + rng.normal(0, 0.5, 400)
    return fit(table, y, 150), table, y


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"height": np.nan}, "'height' of X has missing values"),
        ({"town": "Rye"}, r"'town' of X has the categories \['Rye'\]"),
        ({"height": 1.7}, "'height' of X has values far outside"),
    ],
)
def test_intervals_hold_where_an_input_is_unlike_those_of_training(heights, change, message):
    regressor, table, y = heights
    with pytest.warns(PyroDiscoWarning, match=message):
        low, high = regressor.predict_quantiles(table[:200].assign(**change), [0.05, 0.95])
    assert ((low < y[:200]) & (y[:200] < high)).mean() > 0.85


def test_rows_of_little_weight_set_no_scale(rng):
    x = np.r_[rng.normal(size=200), 1e4 * rng.normal(size=200)][:, None]
    weights = np.repeat([1, 1e-9], 200)
    order = rng.permutation(400)
    regressor = fit(x[order], np.sin(x[order, 0]), 200, sample_weight=weights[order])
    assert np.std(regressor.predict(x[:200]) - np.sin(x[:200, 0])) < 0.1


@pytest.mark.parametrize("weights", [[1, 1e-6, 1e-6], [1] * 3 + [1e-6] * 97])
def test_a_few_rows_with_all_the_weight_are_refused(weights):
    with pytest.raises(ValueError, match="sample_weight is so uneven"):
        fit(np.eye(len(weights)), np.arange(len(weights)), 1, sample_weight=weights)

"""Inputs as people have them give the clean result, or a message that names the column."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pyro_disco.regression.strays import find_strays
from tests.regression.fits import fit

START = np.datetime64("2020-01-06")  # a Monday


@pytest.mark.parametrize(("count", "code"), [(30, -9999), (1, 1e10)])
def test_a_code_or_a_slip_is_read_as_missing(rng, count, code):
    table = pd.DataFrame(rng.normal(0, 0.01, (200, 2)), columns=["a", "b"])
    y = 100 * table["a"]
    coded = table.assign(a=np.where(np.arange(200) < count, code, table["a"]))
    clean = coded.replace(code, np.nan)
    with pytest.warns(
        UserWarning, match=f"'a' of X holds {code:.10g} in {count} rows".replace("+", ".")
    ):
        regressor = fit(coded, y)
    assert_array_equal(regressor.predict(coded), fit(clean, y).predict(clean))
    assert np.std(regressor.predict(table) - y) < 0.15


def test_strays_are_told_from_tails(rng):
    ages = rng.integers(18, 80, 500)
    assert find_strays(np.r_[ages, [999] * 9, [-9999] * 4, [-8888] * 4]) == [-9999, -8888, 999]
    assert find_strays(np.r_[ages % 2, [-999] * 9]) == [-999]
    for _ in range(20):
        assert not find_strays(rng.lognormal(0, 2, 1000))
        assert not find_strays((rng.random(1000) < 0.01) * rng.lognormal(8, 1, 1000))
    assert not find_strays(np.r_[np.zeros(999), 1e6])


def test_a_wild_target_is_left_out(rng):
    x = rng.normal(size=(100, 1))
    y = pd.Series(np.r_[1e12, x[1:, 0]], name="price")
    with pytest.warns(UserWarning, match=r"'price' of y holds 1e\+12 in 1 rows.*left out"):
        regressor = fit(x, y, 5)
    assert_array_equal(regressor.predict(x), fit(x[1:], y[1:], 5).predict(x))


@pytest.fixture(scope="module")
def daily():
    days = np.random.default_rng(0).integers(400, size=400)
    return fit(pd.DataFrame({"day": (START + days).astype(str)}), days / 40, 200)


@pytest.mark.parametrize(
    "dress",
    [
        lambda day: [str(day)],
        lambda day: [f" {day}T00:00:00Z".replace("-", "/")],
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


@pytest.mark.parametrize("layout", ["%d/%m/%Y", "%d.%m.%Y %H:%M", "%b %d, %Y", "%Y-%m"])
def test_dates_that_could_be_misread_are_reported(layout):
    days = pd.Series(START + 30 * (np.arange(40) % 5)).dt.strftime(layout)
    with pytest.warns(UserWarning, match="'day' of X seems to hold dates.*format="):
        fit(pd.DataFrame({"day": days}), np.arange(40) % 5, 1)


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


def test_another_unit_and_new_categories_are_reported(rng):
    towns = [*rng.choice(["Ayr", "Ely"], 98), "Rye", "Wem"]
    table = pd.DataFrame({"height": rng.normal(170, 10, 100), "town": towns})
    regressor = fit(table, table["height"], 3)
    regressor.predict(table.assign(height=rng.normal(170, 12, 100)))
    with pytest.warns(UserWarning, match="'height' of X has values far outside"):
        regressor.predict(table.assign(height=table["height"] / 100))
    with pytest.warns(UserWarning, match=r"'town' of X has the categories \['AYR', 'ELY'"):
        regressor.predict(table.assign(town=table["town"].str.upper()))


def test_codes_that_look_like_one_number_stay_apart(rng):
    table = pd.DataFrame({"version": rng.choice(["3.1", "3.10", "3.9"], 100)})
    y = (table["version"] == "3.10") + 0.01 * rng.normal(size=100)
    with pytest.warns(UserWarning, match=r"'version' of X holds both '3\.1' and '3\.10'"):
        regressor = fit(table, y)
    assert_allclose(regressor.predict(table), y, atol=0.1)


def test_rows_of_little_weight_set_no_scale(rng):
    x = np.r_[rng.normal(size=200), 1e4 * rng.normal(size=200)][:, None]
    weights = np.repeat([1, 1e-9], 200)
    order = rng.permutation(400)
    regressor = fit(x[order], np.sin(x[order, 0]), 200, sample_weight=weights[order])
    assert np.std(regressor.predict(x[:200]) - np.sin(x[:200, 0])) < 0.1


def test_one_row_with_all_the_weight_is_reported():
    with pytest.warns(UserWarning, match="One row has nearly all of sample_weight"):
        fit(np.eye(3), [0.1, 0.2, 0.3], 1, sample_weight=[1, 1e-6, 1e-6])


def test_addresses_are_not_taken_for_dates():
    table = pd.DataFrame({"street": ["12 Market St", "30 Mayfair", "Decatur 10"] * 20})
    y = np.arange(60) % 3
    assert_allclose(fit(table, y).predict(table), y, atol=0.2)
